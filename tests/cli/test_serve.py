import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

openai = pytest.importorskip("openai")


@pytest.fixture
def client(checkpoint_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [
        "--model",
        checkpoint_folder,
        "--device",
        "cpu",
        "--method",
        "tests/own_method.py:ByTextEffect",
        "--layers",
        0,
        3,
        "--port",
        port,
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "crg_kernels", "serve", *map(str, options)]
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
    try:
        deadline = time.monotonic() + 240
        while True:
            with socket.socket() as attempt:
                if attempt.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, (tmp_path / "log").read_text()
            assert time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct)
    finally:
        server.terminate()
        server.wait(60)


def test_the_server_answers_gated_whole_and_streamed(client, crg, photo, checkpoint_folder):
    arguments = (
        "--prompt",
        "the dog",
        "--method",
        "tests.own_method:ByTextEffect",
        "--layers",
        0,
        3,
        "--max-new-tokens",
        12,
        "--compare",
        "--json",
    )
    expected = json.loads(crg("generate", photo, *arguments).stdout)
    assert expected["text"] != expected["ungated_text"]
    url = "data:image/png;base64," + base64.b64encode(photo.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "the dog"}]
    request = {
        "model": checkpoint_folder.name,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": 12,
    }
    whole = client.chat.completions.create(**request, temperature=0).choices[0].message.content
    chunks = client.chat.completions.create(**request, temperature=0, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
    assert whole.strip() == "".join(pieces).strip() == expected["text"].strip()
    assert sum(map(bool, pieces)) > 1


def test_a_checkpoint_that_names_remote_code_is_not_served(crg, checkpoint_folder, tmp_path):
    path = shutil.copytree(checkpoint_folder, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"auto_map": {"AutoTokenizer": ["code.Class", None]}})
    )
    result = crg("serve", model=path.parent)
    assert result.exit_code == 1
    assert "names remote code" in result.stderr
