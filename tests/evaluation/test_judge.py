"""MMHal, with a judge on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.albums import write_lines


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0][
                "content"
            ]
            seen.append((self.headers["Authorization"], prompt))
            reply = "Unsure." if "riddle" in prompt else f"**Rating:** {1 if 'green' in prompt else 5}"
            self.send_response(200)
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


def test_ratings_under_3_are_hallucinations_and_openais_key_stays_here(score, judge, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    path = rows(tmp_path, "It is red {}.", "It is green.")
    found = score("mmhal", path, "--labels", path, *judge[0])
    assert (found["score"], found["hallucination_rate"]) == (3, 50)
    assert "not comparable" in found["notes"][1]
    assert [key for key, _ in judge[1]] == ["Bearer none"] * 2
    assert "needs a judge" in score("mmhal", path, "--labels", path)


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
