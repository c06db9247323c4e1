"""A stand-in for W&B on loopback, with just what writing a run and resuming it ask for."""

import gzip
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StandIn(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = defaultdict(list)  # by run id
        self.summaries = {}
        self.received = b""

    def take(self, run_id, files):
        for line in files.get("wandb-history.jsonl", {}).get("content", []):
            self.history[run_id].append(json.loads(line))
        for line in files.get("wandb-summary.json", {}).get("content", []):
            self.summaries[run_id] = json.loads(line)

    def answer(self, operation, variables):
        run_id = variables.get("name")
        if operation == "UpsertBucket":
            project = {"name": "project", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": run_id or "", "displayName": "", "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if operation == "RunResumeStatus" and self.history.get(run_id):
            rows = self.history[run_id]
            bucket = {
                "name": run_id,
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(rows[-1])]),
                "eventsTail": "[]",
                "summaryMetrics": "{}",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"bucket": bucket}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team", "username": "someone"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.received += body
        answer = {}
        if self.path.endswith("file_stream"):
            self.server.take(self.path.split("/")[-2], json.loads(body).get("files", {}))
        elif self.path.endswith("graphql"):
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            answer = {"data": self.server.answer(operation, request.get("variables") or {})}
        content = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *arguments):
        """Stay quiet."""
