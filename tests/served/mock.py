"""An OpenAI-compatible server on loopback. A test gives it a function from a request's body to a reply."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DROP = object(), object()


@dataclass
class Raw:
    status: int
    body: str | dict = ""
    headers: dict = field(default_factory=dict)


def error(status, message="no", headers=None, **details):
    return Raw(status, {"error": {"message": message, **details}}, headers or {})


def completion(content, finish_reason="stop", tokens=None, **message):
    """`tokens` has for each position a mapping from text to log-probability, the chosen one first."""

    def entry(text, logprob):
        piece = text if isinstance(text, bytes) else text.encode()
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    rows = [[entry(*pair) for pair in position.items()] for position in tokens or []]
    logprobs = {"content": [row[0] | {"top_logprobs": row} for row in rows]} if rows else None
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Raw(
        200, {"choices": [choice | {"logprobs": logprobs}], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
    )


def asked(body):
    return body["messages"][-1]["content"]


@dataclass
class Served:
    url: str
    reply: object
    requests: list = field(default_factory=list)
    api_keys: set = field(default_factory=set)

    @property
    def keys(self):
        return {"model.url": self.url}


@contextmanager
def serving(reply, key=None):
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            served.api_keys.add(self.headers["Authorization"].removeprefix("Bearer "))
            if self.path != "/v1/chat/completions":
                found = error(404, "no such path")
            elif key and self.headers["Authorization"] != f"Bearer {key}":
                found = error(401, f"Incorrect key: {self.headers['Authorization']}")
            else:
                served.requests.append(body)
                found = served.reply(body)
            if found is HANG:
                closing.wait()
            if found is HANG or found is DROP:
                return
            found = completion(found) if isinstance(found, str) else found
            content = (found.body if isinstance(found.body, str) else json.dumps(found.body)).encode()
            with suppress(ConnectionError):
                self.send_response(found.status)
                for name, value in ({"Content-Type": "application/json"} | found.headers).items():
                    self.send_header(name, value)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # a client that is killed in the middle of a request
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        served = Served(f"http://127.0.0.1:{server.server_port}/v1", reply)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield served
        finally:
            closing.set()
            server.shutdown()


@contextmanager
def closed_port():
    """The address of a port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"
