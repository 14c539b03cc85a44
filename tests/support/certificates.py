"""A private authority, and the files that it signs."""

import trustme

from shoal.client import Tls


class Authority:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self._inner = folder, trustme.CA()
        self.ca = folder / "ca.crt"
        self._inner.cert_pem.write_to_path(self.ca)

    def issue(self, name):
        """The paths of a certificate for loopback, and of its key."""
        leaf = self._inner.issue_cert("127.0.0.1")
        paths = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        leaf.cert_chain_pems[0].write_to_path(paths[0])
        leaf.private_key_pem.write_to_path(paths[1])
        return paths

    def client(self):
        return Tls(self.ca, *self.issue("client"))
