"""Exits 0 if the server in this container is ready. Give its port as the argument, if that is not 8470."""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def readiness(connection: HTTPConnection) -> tuple[int, str]:
    connection.request("GET", "/readyz")
    response = connection.getresponse()
    return response.status, response.read().decode(errors="replace")


def main(port: int) -> str | None:
    # A certificate is for the server's public name, and nothing secret is sent here.
    any_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    any_certificate.check_hostname, any_certificate.verify_mode = False, ssl.CERT_NONE
    try:
        try:
            status, body = readiness(HTTPConnection("127.0.0.1", port))
        except (HTTPException, ConnectionResetError):
            status, body = readiness(HTTPSConnection("127.0.0.1", port, context=any_certificate))
    except (HTTPException, OSError) as error:
        return f"No answer on port {port}: {error}"
    return None if status == 200 else body


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 8470))
