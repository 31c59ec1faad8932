"""A real S3 server on loopback, and a relay in front of it that records requests and fails on demand."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import programs
from tests.support.harness import wait_until

KEY, SECRET, READER = "pgfs-test-key", "pgfs-test-secret-0123456789", "pgfs-test-reader"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
_PARTS = ("master", "volume", "filer", "s3")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Seaweed:
    def __init__(self, directory):
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
        ]
        (directory / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        # No option moves these.
        self._sockets = [Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock") for part in _PARTS]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        command = [
            "setpriv", "--pdeathsig=KILL", programs.find("weed"), "server", f"-dir={directory}",
            "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none",
            "-master.volumeSizeLimitMB=4096", "-volume.max=1000", "-volume.preStopSeconds=0", "-volume.minFreeSpace=0",
            "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0",
            f"-filer.localSocket={directory}/filer.sock", f"-s3.localSocket={directory}/s3.sock",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]  # fmt: skip
        with (directory / "log").open("w") as log:
            self._process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, process_group=0)
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET,
            config=Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 1}),
        )  # fmt: skip

        def is_up():
            assert self._process.poll() is None, (directory / "log").read_text()
            with contextlib.suppress(BotoCoreError, ClientError):
                with contextlib.suppress(self.client.exceptions.BucketAlreadyOwnedByYou):
                    self.client.create_bucket(Bucket="shared")
                # A new server holds its second write for about 13 seconds, which is longer than pgfs waits.
                return [self.client.put_object(Bucket="shared", Key="up", Body=b"up") for _ in range(3)]

        try:
            wait_until(is_up, 120)
        except BaseException:
            self.close()
            raise

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for socket_file in self._sockets:
            socket_file.unlink(missing_ok=True)


class Folder:
    """A prefix of its own, as the test sees it. pgfs reaches it through `relay`."""

    def __init__(self, seaweed, bucket="shared"):
        self.client, self.bucket, self.prefix = seaweed.client, bucket, uuid.uuid4().hex
        self.url, self.relay = f"s3://{bucket}/{self.prefix}", Relay(seaweed.port)

    def sizes(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix + "/")
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}

    def total(self):
        return sum(self.sizes().values())

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket=self.bucket, Key=key)

    def everything(self):
        return b"".join(map(self.get, self.sizes()))

    def versions(self):
        listed = self.client.list_object_versions(Bucket=self.bucket, Prefix=self.prefix + "/")
        return [
            self.client.get_object(Bucket=self.bucket, Key=each["Key"], VersionId=each["VersionId"])["Body"].read()
            for each in listed.get("Versions", ())
        ]


class Trap:
    def __init__(self, method, is_delivered):
        self.method, self.is_delivered = method, is_delivered
        self.sprung, self.released = threading.Event(), threading.Event()


class Relay(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.endpoint = port, f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        """(method, bytes either way) for each that carried a pack's content, or deleted one."""
        self.refused = ()
        """The methods whose connections are cut."""
        self.loses_replies = self.garbles = False
        self.answer_for_versions = self.version_headers = None
        """A status and a body to give in place of a listing of versions, and the headers that asked for it."""
        self.traps = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def hold(self, method, is_delivered):
        """The next such request for a pack waits, before or after the server has it, until it is released."""
        self.traps.append(trap := Trap(method, is_delivered))
        return trap

    def cut_off(self):
        self.refused = ("GET", "PUT", "DELETE")

    def heal(self):
        self.refused, self.loses_replies, self.garbles = (), False, False
        self.answer_for_versions = None

    def sizes(self, method):
        return [size for each, size in self.requests if each == method]

    def handle_error(self, *_):
        """A client that was killed."""

    def close(self):
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_pack, trap = "?" not in self.path and "/trial-" not in self.path, None
        self.close_connection = self.command in relay.refused
        if self.close_connection:
            return
        if relay.answer_for_versions and "?versions" in self.path:
            relay.version_headers, (status, data) = self.headers, relay.answer_for_versions
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
            return
        if is_pack and relay.traps and relay.traps[0].method == self.command:
            trap = relay.traps.pop(0)
        self._wait(trap, False)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            data = reply.read()
        self._wait(trap, True)
        if is_pack:
            relay.requests.append((self.command, len(body) + len(data)))
            self.close_connection = relay.loses_replies
            data = data[::-1] if relay.garbles and reply.status == 206 else data
        if not self.close_connection:
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_PUT = do_DELETE = relay

    @staticmethod
    def _wait(trap, is_delivered):
        if trap and trap.is_delivered == is_delivered:
            trap.sprung.set()
            trap.released.wait(60)

    def log_message(self, *_):
        pass
