"""Access control: only a browser that opened the printed URL gets in, and only from the console's own pages.

There is no cookie, since a browser would send it to every port of the host, including an agent's dev server. Instead,
page URLs carry a key that allows only reading. A change needs the token, which is kept in localStorage, since browsers
keep that separate for each port.
"""

import hmac
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, for a tunnel. Any other host name could be a DNS rebinding attack.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # an origin includes its port
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
NO_TOKEN = "This needs the token of the console. Open the URL that `pgfs console` printed."
_ENTRANCE = f"""<!doctype html>
<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>pgfs</title>
<link rel="icon" href="/assets/icon.svg"><script type="module" src="/assets/enter.js"></script>
<p hidden>{NO_TOKEN}</p><noscript>{NO_TOKEN}</noscript>
"""


class Keys:
    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        self.read_key = secrets.token_urlsafe(16)

    def is_token(self, given: str | None) -> bool:
        return _is_same(given, self.token)

    def may_read(self, request: Request) -> bool:
        """A wrong token is refused even with the right key, or the page would store it in place of the right one."""
        query = request.query_params
        return self.is_token(query["token"]) if "token" in query else _is_same(query.get("key"), self.read_key)


class AccessCheck:
    def __init__(self, app: ASGIApp, assets: ASGIApp, keys: Keys) -> None:
        """`assets` are served without a key, so they must reveal nothing of the workspace, even in an error."""
        self._app, self._assets, self._keys = app, assets, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, is_asset = Request(scope), scope["path"].startswith("/assets/")
        refusal = _refusal(request, is_asset or self._keys.may_read(request))

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        return await (refusal or (self._assets if is_asset else self._app))(scope, receive, with_headers)


def _refusal(request: Request, is_known: bool) -> Response | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not is_known:
        # A bookmark or a typed URL gets a page that adds the key which this browser has. Another site's link does not.
        may_enter = request.method == "GET" and request.headers.get("sec-fetch-site") != "cross-site"
        return HTMLResponse(_ENTRANCE, 401) if may_enter else PlainTextResponse(NO_TOKEN, 401)
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("The console answers only as 127.0.0.1 or localhost.", 403)
    if origin != f"http://{host}" and (origin or request.method not in ("GET", "HEAD")):
        return PlainTextResponse("The console answers only its own pages.", 403)
    return None


def _is_same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(errors="replace"), secret.encode())
