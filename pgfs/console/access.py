"""Who may ask: only a browser that was given the printed URL, and only from the console's own pages."""

import hashlib
import hmac
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, for a tunnel. Another name would be a stranger's that was made to point here.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
NO_TOKEN = "This needs the token of the console. Open the URL that `pgfs console` printed."


class Keys:
    """A browser sends a cookie to every port of a host, an agent's dev server too. So the cookie only reads."""

    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self.cookie_name = f"pgfs-{port}"
        self.cookie = hmac.new(self.token.encode(), b"cookie", hashlib.sha256).hexdigest()

    def is_token(self, given: str | None) -> bool:
        return _is_same(given, self.token)

    def has_cookie(self, request: Request) -> bool:
        return _is_same(request.cookies.get(self.cookie_name), self.cookie)


class Gate:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        keys, request = self._keys, Request(scope)
        has_token = keys.is_token(request.query_params.get("token"))
        # A page would keep a wrong token, as from an earlier console's URL, in place of the right one.
        refusal = _refusal(request, has_token if "token" in request.query_params else keys.has_cookie(request))

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if has_token and not refusal:
                    headers.append("Set-Cookie", f"{keys.cookie_name}={keys.cookie}; HttpOnly; SameSite=Strict; Path=/")
            await send(message)

        return await (refusal or self._app)(scope, receive, with_headers)


def _refusal(request: Request, is_known: bool) -> Response | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not is_known:
        return PlainTextResponse(NO_TOKEN, 401)
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 403)
    if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
        return PlainTextResponse("The console answers only its own pages.", 403)
    return None


def _is_same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())
