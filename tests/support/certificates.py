"""A throwaway authority, and a certificate from it for `tasuki` and for loopback."""

import subprocess


def write_certificates(folder):
    def openssl(name, *options):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"
        files = "-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN={name}"
        command = ["openssl", "req", "-x509", "-days", "2", *key, *files, *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    names = (
        "-addext",
        "subjectAltName=DNS:tasuki,IP:127.0.0.1",
        "-addext",
        "basicConstraints=CA:FALSE",
    )
    openssl("tasuki", "-CA", "ca.pem", "-CAkey", "ca.key", *names)
    return [str(folder / name) for name in ("tasuki.pem", "tasuki.key", "ca.pem")]
