"""A loopback Messages API that plays a script, and rejects what the real one rejects."""

import hashlib
import itertools
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-ant-made-up-4f9c2d71e8b3"
MODEL = "claude-opus-5-6"
FIELDS = {
    *("model", "max_tokens", "messages", "system", "tools", "tool_choice", "thinking", "output_config"),
    *("cache_control", "stream", "metadata", "stop_sequences", "service_tier"),
}
BLOCK_FIELDS = {
    "text": {"text", "citations"},
    "thinking": {"thinking", "signature"},
    "tool_use": {"id", "name", "input", "caller"},
    "tool_result": {"tool_use_id", "content", "is_error"},
}


@dataclass
class Reply:
    """`fault` strikes inside the last block: cut, reset, garbage, overload, stall, pings or trickle."""

    blocks: list
    stop_reason: str = "tool_use"
    stop_details: dict | None = None
    fault: str | None = None
    output_tokens: int = 200  # over the request's max_tokens, the reply stops there


@dataclass
class Failure(Exception):
    status: int
    type: str
    message: str
    code: str | None = None
    headers: dict = field(default_factory=dict)

    def body(self):
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": self.type, "message": self.message, **details}}


SILENCE = object()  # a step that sends not even a status line
OVERLOADED = Failure(529, "overloaded_error", "Overloaded")


def text(words):
    return {"type": "text", "text": words}


def call(tool, /, **fields):
    return {"type": "tool_use", "name": tool, "input": fields}


def says(words):
    return Reply([text(words)], "end_turn")


def _require(condition, message):
    if not condition:
        raise Failure(400, "invalid_request_error", message)


def _blocks(content):
    return [text(content)] if isinstance(content, str) else content


def _units(request):
    """The prompt in the order that the cache sees it, as (role, block)."""
    return [
        *(("tools", tool) for tool in request.get("tools", [])),
        *(("system", block) for block in _blocks(request.get("system", []))),
        *((turn["role"], block) for turn in request["messages"] for block in _blocks(turn["content"])),
    ]


def _canonical(units):
    plain = [
        (role, {key: value for key, value in block.items() if key != "cache_control" and value is not None})
        for role, block in units
    ]
    return json.dumps(plain, sort_keys=True)


def _tokens(units):
    return len(_canonical(units)) // 4 if units else 0


def _signature(units, thought):
    """A thought is bound to all that came before it, so a history that was edited is found out."""
    return hashlib.sha256((_canonical(units) + thought).encode()).hexdigest()


def _check_settings(request):
    for name in request.keys() - FIELDS:
        _require(False, f"{name}: Extra inputs are not permitted")
    if request.get("model") != MODEL:
        raise Failure(404, "not_found_error", f"model: {request.get('model')}")
    most = request.get("max_tokens")
    _require(type(most) is int and 1 <= most <= 128_000, "max_tokens: out of range")
    _require(request.get("stream") or most <= 21_333, "streaming is required for so many max_tokens")
    _require(
        request.get("tool_choice", {}).get("type") not in ("any", "tool"), "tool_choice: cannot be forced"
    )
    _require(request.get("thinking", {}).get("type", "adaptive") == "adaptive", "thinking.type: use adaptive")
    effort = request.get("output_config", {}).get("effort", "high")
    _require(effort in ("low", "medium", "high", "xhigh", "max"), "output_config.effort: unknown")
    names = [tool["name"] for tool in request.get("tools", [])]
    _require(len(set(names)) == len(names), "tools: names must be unique")
    for tool in request.get("tools", []):
        _require(re.fullmatch(r"[\w-]{1,64}", tool["name"], re.ASCII), "tools: bad name")
        _require(tool.get("input_schema", {}).get("type") == "object", "tools: input_schema is no object")


def _check_history(request):
    messages, units = request["messages"], _units(request)
    _require(messages and messages[0]["role"] == "user", "messages: the first must be the user's")
    _require(messages[-1]["role"] == "user", "messages: this model does not support prefill")
    _require(all(message["content"] for message in messages), "messages: content must not be empty")
    markers = sum("cache_control" in block for _, block in units) + ("cache_control" in request)
    _require(markers <= 4, "a maximum of 4 blocks with cache_control may be provided")
    for index, (role, block) in enumerate(units):
        if role == "tools":
            continue
        extra = block.keys() - BLOCK_FIELDS[block["type"]] - {"type", "cache_control"}
        _require(not extra, f"{extra}: Extra inputs are not permitted")
        if block["type"] == "text":
            _require(block["text"].strip(), "text content blocks must be non-empty")
        if block["type"] == "thinking":
            signed = block.get("signature") == _signature(units[:index], block["thinking"])
            _require(signed, "thinking: invalid signature; the history must be append-only")
        if block["type"] == "tool_result":
            _require(block.get("content") or not block.get("is_error"), "an error result needs content")
    asked = []
    for role, turns in itertools.groupby(messages, lambda message: message["role"]):
        blocks = [block for turn in turns for block in _blocks(turn["content"])]
        if role == "assistant":
            _require(blocks[0]["type"] == "thinking", "thinking blocks must be passed back")
            asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
            continue
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        _require(sorted(answered) == sorted(asked), "tool_result ids must match the tool_use ids before them")
        leading = blocks[: len(answered)]
        _require(all(block["type"] == "tool_result" for block in leading), "tool results must come first")


class MessagesServer(ThreadingHTTPServer):
    """Each valid request takes the next step of `script`. The last step repeats."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = [says("Nothing to do.")]
        self.context_window = 200_000
        self.requests, self.rejected, self.usage = [], [], []
        self.closing = threading.Event()
        self._cached = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def results(self, index=-1):
        """The tool results that a request ends with."""
        return self.requests[index]["messages"][-1]["content"]

    def admit(self, path, headers, request):
        if headers["Authorization"] != f"Bearer {KEY}":  # it echoes the key, as a careless gateway would
            raise Failure(401, "authentication_error", f"invalid key: {headers['Authorization']}")
        if path != "/v1/messages":
            raise Failure(404, "not_found_error", "Not found")
        _require(headers["anthropic-version"], "anthropic-version: header is required")
        _check_settings(request)
        _check_history(request)
        size = _tokens(_units(request))
        _require(size <= self.context_window, f"prompt is too long: {size} tokens > {self.context_window}")
        self.requests.append(request)
        return self.script.pop(0) if len(self.script) > 1 else self.script[0]

    def bill(self, request):
        """The longest prefix that an earlier marker stored is read, and the rest written up to the last."""
        units = _units(request)
        marks = [index + 1 for index, (_, block) in enumerate(units) if "cache_control" in block]
        marks += [len(units)] * ("cache_control" in request)
        last = max(marks, default=0)
        known = max((end for end in range(last + 1) if _canonical(units[:end]) in self._cached), default=0)
        self._cached |= {_canonical(units[:end]) for end in marks}
        read, marked = _tokens(units[:known]), _tokens(units[:last])
        self.usage.append(
            {
                "input_tokens": _tokens(units) - marked + 3,
                "cache_creation_input_tokens": marked - read or None,
                "cache_read_input_tokens": read or None,
                "output_tokens": 1,
            }
        )
        return self.usage[-1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_POST(self):
        self.close_connection = True
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            step = self.server.admit(self.path, self.headers, request)
        except Failure as failure:
            self.server.rejected.append(failure.message)
            step = failure
        try:
            if step is SILENCE:
                self.server.closing.wait()
            elif isinstance(step, Failure):
                self._fail(step)
            else:
                self._stream(step, request)
        except ConnectionError:  # the client has given up
            pass

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _fail(self, failure):
        body = json.dumps(failure.body()).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **failure.headers}
        self._begin(failure.status, headers)
        self.wfile.write(body)

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _event(self, kind, /, **fields):
        self._chunk(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def _stream(self, reply, request):
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        usage, number = self.server.bill(request), len(self.server.requests)
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": MODEL}
        self._event("message_start", message=message | {"content": [], "stop_reason": None, "usage": usage})
        self._event("ping")
        thought = {"type": "thinking", "thinking": f"Thought {number}."}
        blocks = [thought | {"signature": _signature(_units(request), thought["thinking"])}, *reply.blocks]
        for index, block in enumerate(blocks):
            start, deltas = _pieces(block, f"toolu_{number}_{index}")
            faulty = reply.fault and index == len(blocks) - 1
            self._event("content_block_start", index=index, content_block=start)
            for delta in deltas[:-1] if faulty else deltas:
                self._event("content_block_delta", index=index, delta=delta)
            if faulty:
                self._strike(reply.fault, index)
                return
            self._event("content_block_stop", index=index)
        usage["output_tokens"] = min(reply.output_tokens, request["max_tokens"])
        reason = "max_tokens" if reply.output_tokens > request["max_tokens"] else reply.stop_reason
        delta = {"stop_reason": reason, "stop_sequence": None, "stop_details": reply.stop_details}
        self._event("message_delta", delta=delta, usage={"output_tokens": usage["output_tokens"]})
        self._event("message_stop")
        self._chunk(b"")

    def _strike(self, fault, index):
        if fault == "overload":
            self._event("error", error=OVERLOADED.body()["error"])
        if fault == "garbage":
            self._chunk(b"event: content_block_delta\ndata: {not json\n\n")
        while fault in ("stall", "pings", "trickle") and not self.server.closing.wait(0.05):
            if fault == "pings":
                self._event("ping")
            if fault == "trickle":
                self._event("content_block_delta", index=index, delta={"type": "text_delta", "text": "m"})
        if fault != "reset":
            self._chunk(b"")


def _pieces(block, call_id):
    """How a block starts, and the deltas that fill it."""

    def deltas(kind, key, whole):
        return [{"type": kind, key: whole[start : start + 40]} for start in range(0, len(whole), 40)]

    if block["type"] == "text":
        return text(""), deltas("text_delta", "text", block["text"])
    if block["type"] == "tool_use":
        start = block | {"id": call_id, "input": {}}
        return start, deltas("input_json_delta", "partial_json", json.dumps(block["input"]))
    signature = {"type": "signature_delta", "signature": block["signature"]}
    start = {"type": "thinking", "thinking": "", "signature": ""}
    return start, [*deltas("thinking_delta", "thinking", block["thinking"]), signature]
