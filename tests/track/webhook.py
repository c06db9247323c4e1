"""A webhook on loopback that keeps what it is told."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

SECRET = "T000-B000-s3cr3t"


class Webhook(HTTPServer):
    """It answers with `code`. With None it hangs up, as a server that is down behind a proxy."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}"
        self.code = 200
        self.posts = []

    @property
    def statuses(self):
        return [post["status"] for post in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.code is None:
            return
        if self.server.code == 200 and self.headers["Content-Type"] == "application/json":
            self.server.posts.append(json.loads(body, parse_constant=_refuse))
        self.send_response(self.server.code, self.path)  # servers do echo the address
        self.send_header("Location", "/moved")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        """Stay quiet."""


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON.")
