"""A function served over loopback, on as much of the Open Inference Protocol as a client needs."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.reply({"name": "model", "platform": "", "inputs": self.server.inputs, "outputs": []})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        (tensor,) = request["inputs"]
        self.infer(np.array(tensor["data"], np.float32).reshape(tensor["shape"]))

    def infer(self, rows):
        answers = np.asarray(self.server.function(rows))
        self.server.answered += len(rows)
        datatype = {"f": "FP32", "i": "INT64", "U": "BYTES"}[answers.dtype.kind]
        output = {"name": "answer", "shape": answers.shape, "datatype": datatype}
        self.reply({"model_name": "model", "outputs": [output | {"data": answers.tolist()}]})

    def reply(self, body, status=200, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def served(function, handler=Handler):
    """The server has the model's `address`, and counts the rows that it has `answered`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.function, server.inputs, server.answered = function, [], 0
        server.address = f"http://127.0.0.1:{server.server_port}/v2/models/model"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
