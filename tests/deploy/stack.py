"""A compose file's services as local processes, each on a loopback address of its own."""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from tests.deploy.files import SECRETS, read_yaml
from tests.support.cluster import free_port
from tests.support.server import Client, Process

PORTS = 6379, 8000, 9090, 9180, 50051


class Stack:
    """Commands, variables and health checks are the file's, but for hosts, ports and paths."""

    def __init__(self, services, images, folder):
        self.services, self._images, self._folder = services, images, folder
        self._hosts = {name: f"127.0.0.{number}" for number, name in enumerate(services, 2)}
        self._ports = {port: free_port() for port in PORTS}
        self.processes = {}
        self.client = Client(f"http://{self.address('gateway', 8000)}", SECRETS["TASUKI_API_KEY"])

    def address(self, name, port):
        return f"{self._hosts[name]}:{self._ports[port]}"

    def start(self, name):
        image, command = self._image(name), self.services[name]["command"]
        if name == "prometheus":
            program, command = ["prometheus"], self._mount_for_prometheus(command)
        else:
            program = image.entrypoint if image else []
        arguments = [self._here(name, each) for each in command]
        options = {"cwd": self._folder, "env": self._environment(name)}
        self.processes[name] = Process(*arguments, program=program, **options)

    def healthy(self, name):
        kind, *check = (self._here(name, x) for x in self.services[name]["healthcheck"]["test"])
        command = {"CMD": [], "CMD-SHELL": ["sh", "-c"]}[kind] + check
        return not subprocess.run(
            command, env=self._environment(name), capture_output=True
        ).returncode

    def wait_until_healthy(self, name):
        # Each check starts a Python, which would slow the loading if it ran without a pause.
        self.processes[name].wait_until(lambda: self.healthy(name) or time.sleep(0.3))

    def stop(self):
        return "".join(process.stop() for process in reversed(self.processes.values()))

    def prometheus(self, route, **parameters):
        url = f"http://{self.address('prometheus', 9090)}/api/v1/{route}"
        with urllib.request.urlopen(f"{url}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.prometheus("query", query=expression)["result"]

    def _image(self, name):
        build = self.services[name].get("build")
        return self._images[build["target"]] if build else None

    def _environment(self, name):
        image, given = self._image(name), self.services[name].get("environment", {})
        own = image.environment if image else {"PATH": os.environ["PATH"]}
        # The model's folder could have a port's digits in its name.
        return own | {
            x: y if x == "TASUKI_MODEL" else self._here(name, y) for x, y in given.items()
        }

    def _here(self, name, text):
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", self._hosts[name], text)
        text = re.sub(r"(?<=@)[\w-]+", lambda host: self._hosts[host[0]], text)
        ports = rf"(?<![^: ])({'|'.join(map(str, PORTS))})\b"
        return re.sub(ports, lambda port: str(self._ports[int(port[0])]), text)

    def _mount_for_prometheus(self, command):
        for volume in self.services["prometheus"]["volumes"]:
            here = self._folder / volume["target"].lstrip("/")
            if volume["type"] == "bind":
                shutil.copytree(volume["source"], here)
            command = [each.replace(f"={volume['target']}", f"={here}") for each in command]
        file = Path(dict(each.split("=", 1) for each in command)["--config.file"])
        config = read_yaml(file)
        for job in config["scrape_configs"]:
            lookups = job.pop("dns_sd_configs")
            job["static_configs"] = [{"targets": self._look_up(each)} for each in lookups]
        file.write_text(yaml.safe_dump(config))
        return command

    def _look_up(self, lookup):
        """What Docker's DNS would answer."""
        return [
            self.address(name, lookup["port"])
            for name, service in self.services.items()
            if {name, *(service["networks"]["default"] or {}).get("aliases", ())}
            & {*lookup["names"]}
        ]
