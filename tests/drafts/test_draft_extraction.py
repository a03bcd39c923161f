"""States from a server that answers as vLLM does. `make interop` has the same run against vLLM itself."""

import http.server
import json
import secrets
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import plain, toy

from shardtune.drafts.teachers.extracted import Extractor
from shardtune.errors import UserError
from shardtune.world import World


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": self.server.name, "root": str(self.server.root)}]})

    @torch.no_grad()
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if status := server.failures and server.failures.pop():
            return self.answer({"error": "the prompt is too long"}, status)
        token_ids, last = torch.tensor(request["prompt"]), []
        with server.model.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
            output = server.model(input_ids=token_ids[None], output_hidden_states=True)
        states = [*output.hidden_states[:-1], *last]
        path = server.folder / f"{secrets.token_hex(8)}.safetensors"
        save_file(
            {"hidden_states": torch.stack([states[n][0] for n in server.layers], 1), "token_ids": token_ids}, path
        )
        path.with_suffix(".safetensors.lock").touch()
        top = output.logits[0, -1].log_softmax(0).topk(20)
        logprobs = {f"token_id:{token}": value.item() for value, token in zip(*top, strict=True)}
        choice = {"logprobs": {"top_logprobs": [logprobs]}}
        return self.answer({"choices": [choice], "kv_transfer_params": {"hidden_states_path": str(path)}})

    def answer(self, values, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(values).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(target, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(name="states-1-2-3-4", layers=[1, 2, 3, 4], root=target, folder=tmp_path, failures=[])
        server.model, server.url = plain.load(target), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_it_trains_as_online_through_a_restart_and_leaves_no_file(draft, server, tmp_path):
    server.failures = [503, None, None]
    settings = {"learning_rate": 1e-3, "draft_vocab_size": None}
    online, served = draft("eagle3", **settings), draft("eagle3", teacher_url=f"{server.url}/v1/", **settings)
    assert served.column("loss") == pytest.approx(online.column("loss"), rel=1e-5)
    assert not list(tmp_path.iterdir()) and "--served-model-name states-1-2-3-4" in served.output
    # vLLM refuses the maps of a vocabulary that is not reduced, and we read such an export without them.
    assert not {"d2t", "t2d"} & served.weights().keys()
    assert toy.load(server.root, served.folder / "final")[1].t2d.all()


def test_a_server_that_would_teach_wrongly_is_refused(server, target, models):
    served = toy.load_served_target(toy.ServingOptions(model_name_or_path=str(target)))
    for name, value, message in [
        ("name", "states-0-1-2-4", "this draft reads states-1-2-3-4"),
        ("root", models("qwen2", num_hidden_layers=4), "another target"),
        ("layers", [1, 2, 4], "writes 3 layers, not 4"),
        ("layers", [1, 2, 3, 0], "do not give its own predictions"),
        ("failures", [400], "the prompt is too long"),
        ("failures", [503] * 1000, "has not answered"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=message):
            patch.setattr(server, name, value)
            with Extractor(server.url, 0.3 if len(server.failures) > 1 else 60, World()) as extractor:
                extractor.connect(served, [1, 2, 3])
