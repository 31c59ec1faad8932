"""A model on loopback that makes a test's tool calls. It speaks Anthropic's, OpenAI's and Google's API."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_ERROR = object()
"""In a script: this request and all later ones fail."""


class Model(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = []
        """The next replies: a tool's name with its arguments, or a function that gives those from the request."""
        self.requests = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def next_call(self, request):
        """None ends the turn. A request without tools is for something else, such as a title."""
        if not request.get("tools"):
            return None
        self.requests.append(text := json.dumps(request))
        if self.script[:1] == [API_ERROR]:
            return API_ERROR
        call = self.script.pop(0) if self.script else None
        return call(text) if callable(call) else call


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request, path = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.path.partition("?")[0]
        api = {"messages": _anthropic, "responses": _openai, "streamGenerateContent": _google}
        stream = next((stream for end, stream in api.items() if path.endswith(end)), None)
        if not stream or (call := self.server.next_call(request)) is API_ERROR:
            error = {"type": "invalid_request_error", "code": 400, "message": "The script ends here."}
            self._send(400, "application/json", json.dumps({"type": "error", "error": error}))
            return
        events = stream(call, uuid.uuid4().hex)
        lines = (f"event: {each.get('type')}\n" * ("type" in each) + f"data: {json.dumps(each)}\n\n" for each in events)
        self._send(200, "text/event-stream", "".join(lines))

    def _send(self, status, kind, body):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


def _anthropic(call, number):
    usage = {"input_tokens": 1, "output_tokens": 1}
    if call:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": call[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if call else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai(call, number):
    if not call:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    elif isinstance(call[1], str):
        item = {"type": "custom_tool_call", "call_id": f"call_{number}", "name": call[0], "input": call[1]}
    else:
        item = {"type": "function_call", "call_id": f"call_{number}", "name": call[0], "arguments": json.dumps(call[1])}
    item |= {"id": f"item_{number}", "status": "completed"}
    response = {"id": f"resp_{number}", "usage": {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}}
    return [
        {"type": "response.created", "response": response | {"output": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response | {"status": "completed", "output": [item]}},
    ]


def _google(call, _number):
    part = {"functionCall": {"name": call[0], "args": call[1]}} if call else {"text": "Done."}
    return [{"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}]
