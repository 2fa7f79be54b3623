"""The files in deploy/, as their own tools read them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import yaml

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"
SECRETS = {
    "TASUKI_API_KEY": "the-key",
    "TASUKI_CLUSTER_SECRET": "the-secret",
    "REDIS_PASSWORD": "the-redis-password",
    "GRAFANA_PASSWORD": "the-grafana-password",
}


def run(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def fresh_copy(folder):
    """Of deploy/, without a developer's own settings."""
    own = shutil.ignore_patterns(".env", "options.env")
    return shutil.copytree(DEPLOY, folder / "deploy", ignore=own)


def compose(deploy, file, **settings):
    """Its services, once .env.example has been copied and these have been filled in."""
    lines = (deploy / ".env.example").read_text().splitlines()
    example = dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))
    assert settings.keys() <= example.keys()
    (deploy / ".env").write_text("".join(f"{x}={y}\n" for x, y in (example | settings).items()))
    command = "docker-compose", "--file", file, "config", "--format", "json"
    output = run(*command, cwd=deploy, env={"PATH": os.environ["PATH"]})
    return json.loads(output.replace("$$", "$"))["services"]  # it prints them escaped again


def kustomize(folder):
    """Its objects, by kind and then by name."""
    objects = {}
    for each in yaml.safe_load_all(run("kubectl", "kustomize", folder)):
        objects.setdefault(each["kind"], {})[each["metadata"]["name"]] = each
    return objects


def read_yaml(file):
    return yaml.safe_load(file.read_text())
