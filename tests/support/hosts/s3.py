"""An S3 on loopback, by moto, and an environment in which AWS's libraries know of nothing else."""

import logging
import os
import threading
from contextlib import contextmanager

import pytest
import s3fs
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class Requests(list):
    """The server's requests so far, each as its method, its path, and the object that it copies, if any."""

    def answer(self, request, moto):
        """A test may replace this, to come between the client and the store."""
        return Response.from_app(moto, request.environ, buffered=True)


def limited_to(prefix, hides_absence):
    """An `answer` for rights to one prefix. AWS may then say 403, and not 404, of a key that is not there."""

    def answer(request, moto):
        key = request.path.lstrip("/").partition("/")[2]
        if (key or request.args.get("prefix", "")).startswith(prefix):
            response = Response.from_app(moto, request.environ, buffered=True)
            if not (hides_absence and response.status_code == 404):
                return response
        return Response("<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>", 403)

    return answer


@contextmanager
def bucket(name):
    """Gives the server's `Requests`."""
    requests, moto = Requests(), DomainDispatcherApplication(create_backend_app)

    def application(environ, respond):
        requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_X_AMZ_COPY_SOURCE")))
        return requests.answer(Request(environ), moto)(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, name="test-s3")
    with pytest.MonkeyPatch.context() as patch:
        for variable in [variable for variable in os.environ if variable.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(variable)
        for variable, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(variable, value)
        s3fs.S3FileSystem.clear_instance_cache()
        thread.start()
        try:
            s3fs.S3FileSystem().mkdir(name)
            yield requests
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            # Moto's buckets would last as long as this process.
            Response.from_app(moto, Request.from_values("/moto-api/reset", method="POST").environ, buffered=True)
            server.shutdown()
            thread.join()
            server.server_close()
