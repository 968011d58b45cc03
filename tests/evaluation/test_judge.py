"""MMHal, with a judge on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.albums import read_lines, write_lines


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body["messages"][0]["content"]
            seen.append((self.headers, prompt))
            if self.path.startswith("/v1/moved") or "forbidden" in prompt:
                self.send_response(401 if "forbidden" in prompt else 307)
                self.send_header("Location", "/v1/chat/completions")
                self.end_headers()
                self.wfile.write(f"Refused: {self.headers['Authorization']}".encode())
                return
            reply = "Unsure." if "riddle" in prompt else f"**Rating:** {1 if 'green' in prompt else 5}"
            self.send_response(429 if "busy" in prompt and len(seen) == 1 else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield ("--judge-url", f"http://127.0.0.1:{server.server_port}/v1", "--judge-model", "mock"), seen
        server.shutdown()


def rows(tmp_path, *answers):
    shared = {
        "question_type": "attribute",
        "image_content": ["Bus"],
        "question": "Colour?",
        "gt_answer": "Red.",
    }
    own = [
        {"image_id": f"x{n}", "image_src": f"photos/{n}.png", "model_answer": x}
        for n, x in enumerate(answers)
    ]
    return write_lines(tmp_path / "mmhal.json", [shared | row for row in own])


def test_ratings_under_3_are_hallucinations(score, judge, tmp_path):
    path = rows(tmp_path, "It is red {}.", "It is green.")
    found = score("mmhal", path, "--labels", path, *judge[0])
    assert (found["score"], found["hallucination_rate"]) == (3, 50)
    assert "not comparable" in found["notes"][1]
    assert "needs a judge" in score("mmhal", path, "--labels", path)


@pytest.mark.parametrize(
    ("key", "login", "expected"),
    [("", "", "Bearer none"), ("own\n", "", "Bearer own"), ("own", "me:p%40ss@", "Basic bWU6cEBzcw==")],
)
def test_the_judge_gets_only_its_own_credential(score, judge, tmp_path, monkeypatch, key, login, expected):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Key: secret")
    (tmp_path / "netrc").write_text("default login secret password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("CRG_JUDGE_API_KEY", key)
    options = [option.replace("//", f"//{login}") for option in judge[0]]
    path = rows(tmp_path, "Red.")
    assert score("mmhal", path, "--labels", path, *options)["score"] == 5
    [(headers, _)] = judge[1]
    assert headers["Authorization"] == expected
    assert "secret" not in str(headers)


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("http://{}", "HTTP 401: 'Refused: Bearer ***'"),
        ("http://me:secret@{}", "HTTP 401: 'Refused: Basic ***'"),
        ("me:secret@{}", "must start with http"),
        ("http://me:secret@", "Cannot reach the judge"),
    ],
)
def test_no_message_shows_a_credential(score, judge, tmp_path, monkeypatch, address, cause):
    monkeypatch.setenv("CRG_JUDGE_API_KEY", "secret")
    url = address.format(judge[0][1].removeprefix("http://"))
    path = rows(tmp_path, "It is forbidden.")
    message = score("mmhal", path, "--labels", path, "--judge-url", url, "--judge-model", "mock")
    assert cause in message
    assert "secret" not in message


def test_a_users_prompt_is_filled_in_and_otherwise_kept(score, judge, tmp_path):
    (tmp_path / "prompt.txt").write_text("{rating} 100%s {} | {} | {} | {}")
    path = rows(tmp_path, "50% {}")
    score("mmhal", path, "--labels", path, *judge[0], "--judge-prompt", tmp_path / "prompt.txt")
    [(_, prompt)] = judge[1]
    assert prompt == "{rating} 100%s Bus | Colour? | Red. | 50% {}"


def test_a_redirect_is_not_followed(score, judge, tmp_path):
    path = rows(tmp_path, "Red.")
    options = [option.replace("/v1", "/v1/moved") for option in judge[0]]
    assert "redirects elsewhere" in score("mmhal", path, "--labels", path, *options)
    assert len(judge[1]) == 1


def test_a_busy_judge_is_asked_again(score, judge, tmp_path):
    path = rows(tmp_path, "A busy street.")
    assert score("mmhal", path, "--labels", path, *judge[0])["score"] == 5
    assert len(judge[1]) == 2


def test_numbered_answers_follow_the_templates_order(score, judge, tmp_path):
    template = read_lines(rows(tmp_path, "", ""))
    template[1] |= {"question": "Shape?", "question_type": "other"}
    options = ("--labels", write_lines(tmp_path / "template.json", template), *judge[0])
    said = [
        {"question_id": 1, "prompt": "Shape?", "text": "It is green."},
        {"question_id": 0, "prompt": "Colour?", "text": "Red."},
    ]
    found = score("mmhal", write_lines(tmp_path / "answers.jsonl", said), *options)
    assert found["parts"] == {"attribute": {"score": 5}, "other": {"score": 1}}
    said[0]["prompt"] = "Size?"
    assert "this answers 'Size?'" in score("mmhal", write_lines(tmp_path / "answers.jsonl", said), *options)


def test_a_reply_without_a_rating_is_no_score(score, judge, tmp_path):
    path = rows(tmp_path, "A riddle.")
    assert "no single rating" in score("mmhal", path, "--labels", path, *judge[0])


def test_a_rerun_asks_the_judge_nothing(crg, judge, album, tmp_path):
    options = (
        "--labels",
        rows(tmp_path, "", ""),
        "--images",
        album.images,
        "--output",
        tmp_path / "out",
        "--json",
    )
    arguments = ("eval", "mmhal", *options, *judge[0], "--max-new-tokens", 4, "--no-random-heads")
    first, asked = crg(*arguments).stdout, len(judge[1])
    assert json.loads(first)["methods"]["greedy"]["metrics"]["score"] == 5
    assert (crg(*arguments).stdout, len(judge[1])) == (first, asked)
