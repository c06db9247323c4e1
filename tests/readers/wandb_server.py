"""A stand-in for W&B's GraphQL service on loopback, with just what reading a run asks for."""

import base64
import gzip
import io
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as parquet

API_KEY = "0123456789abcdef" * 2 + "01234567"


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.limited = ()  # the operations that are answered with HTTP 429

    def add(self, run_id, rows, *, name=None, finished=False, config=None):
        """A finished run's history is served as Parquet, and a live one's through GraphQL."""
        self.runs[run_id] = {
            "rows": rows,
            "name": name or run_id,
            "finished": finished,
            "config": config or {},
        }

    def answer(self, operation, variables):
        if operation in ("Viewer", "GetDefaultEntity", "GetViewer"):
            return {"viewer": {"id": "1", "entity": "team", "username": "someone"}}
        run_id = variables.get("name") or variables.get("run") or variables.get("runName")
        if run_id not in self.runs:
            return {"project": {"run": None}}
        run = self.runs[run_id]
        rows = run["rows"]
        if operation == "RunHistoryKeys":
            fields = {"historyKeys": {"lastStep": rows[-1]["_step"]}}
        elif operation == "RunParquetHistory":
            urls = [f"{self.url}/{run_id}.parquet"] * run["finished"]
            fields = {
                "parquetHistory": {"parquetUrls": urls, "liveData": [] if urls else [{"_step": 0}]}
            }
        elif operation == "SampledHistoryPage":
            spec = json.loads(variables["spec"])
            page = [row for row in rows if spec["minStep"] <= row["_step"] <= spec["maxStep"]]
            complete = [row for row in page if set(spec["keys"]) <= set(row)]
            fields = {
                "sampledHistory": [
                    [{key: _live(row[key]) for key in spec["keys"]} for row in complete]
                ]
            }
        else:
            fields = {
                "id": run_id,
                "name": run_id,
                "displayName": run["name"],
                "state": "finished" if run["finished"] else "running",
                "config": json.dumps(
                    {key: {"value": value} for key, value in run["config"].items()}
                ),
                "summaryMetrics": json.dumps(
                    {key: _live(value) for row in rows for key, value in row.items()}
                ),
            }
        return {"project": {"run": fields}}

    def export(self, run_id):
        rows, file = self.runs[run_id]["rows"], io.BytesIO()
        keys = dict.fromkeys(key for row in rows for key in row)
        parquet.write_table(pa.table({key: [row.get(key) for row in rows] for key in keys}), file)
        return file.getvalue()


def _live(value):
    return "NaN" if value != value else value


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(
            gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        )
        key = base64.b64decode(self.headers["Authorization"].split()[1]).decode().partition(":")[2]
        variables = request.get("variables") or {}
        if key != API_KEY or variables.get("project") == "private":
            self._send(
                401, json.dumps({"errors": [{"message": f"the key {key} has no access"}]}).encode()
            )
            return
        operation = re.search(r"query\s+(\w+)", request["query"])[1]
        if operation in self.server.limited:
            self._send(429, b'{"error": "rate limit exceeded"}')
            return
        self._send(200, json.dumps({"data": self.server.answer(operation, variables)}).encode())

    def do_GET(self):
        content = self.server.export(self.path.strip("/").removesuffix(".parquet"))
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, end = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            self._send(
                206,
                content[start : end + 1],
                {"Content-Range": f"bytes {start}-{end}/{len(content)}"},
            )
        else:
            self._send(200, content, {"Accept-Ranges": "bytes"})

    do_HEAD = do_GET

    def _send(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        """Stay quiet."""
