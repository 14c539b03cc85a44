"""Runs a rendered chart's pods as local processes, in place of the kubelet and KubeRay.

Commands, variables, mounted files, probes and hooks are the chart's. Only these are rewritten:
Services' names and 0.0.0.0 become loopback, ports become free ones, and mounts become folders.
"""

import base64
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from itertools import count
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.charts import Manifests
from support.processes import alive, facts, free_ports, kill_all, program
from support.services import wait_until

LOOPBACK = "127.0.0.1"
_OWN_PROGRAMS = Path(__file__).with_name("bin")
_SHARED_BY_PODS = "gcs-server", "controller", "redis"
_AS_THE_KUBELET = ssl._create_unverified_context()


def _rewritten(value, replacements):
    words = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.-])({words})(?![\w-])")
    return json.loads(pattern.sub(lambda found: replacements[found[0]], json.dumps(value)))


class Pod:
    def __init__(self, container, environment, log, check_all):
        self.container, self.environment, self.log = container, environment, log
        self._check_all = check_all
        self.ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        self.start()

    def start(self):
        self.killed = False
        words = [*self.container["command"], *self.container.get("args", ())]
        with self.log.open("a") as log:
            self.process = psutil.Popen(
                [self._expanded(word) for word in words],
                env=self.environment,
                cwd=self.log.parent,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def passes(self, probe):
        return self._act(self.container[f"{probe}Probe"])

    def wait_until_ready(self):
        def passes_all():
            self._check_all()
            probes = "startup", "readiness", "liveness"
            return all(self.passes(p) for p in probes if f"{p}Probe" in self.container)

        wait_until(passes_all, 600, pause_s=0.5)

    def succeeds(self):
        wait_until(lambda: self._check_all() or self.process.poll() is not None, 600, pause_s=0.5)
        assert self.process.returncode == 0, self.log.read_text()
        return self.log.read_text()

    def delete(self):
        """As Kubernetes does it. Returns the exit status."""
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            assert self._act(hook)
        self.process.terminate()
        status = self.process.wait(120)
        self.kill()
        return status

    def processes(self):
        """A container has those that its first process has left behind, too."""
        sessions = facts(psutil.process_iter(), lambda process: os.getsid(process.pid))
        return [process for process, session in sessions.items() if session == self.process.pid]

    def kill(self):
        self.killed = True
        while left := alive(self.processes()):  # one may start another as it is killed
            kill_all(left)
        self.process.wait()

    def _expanded(self, word):
        def value(found):
            return "$" if found[0] == "$$" else self.environment.get(found[1], found[0])

        return re.sub(r"\$\$|\$\((\w+)\)", value, word)

    def _act(self, action):
        if "exec" in action:
            command = action["exec"]["command"]
            return not subprocess.run(command, env=self.environment, capture_output=True).returncode
        [(kind, own)] = [(k, action[k]) for k in ("httpGet", "tcpSocket", "grpc") if k in action]
        port = self.ports.get(own["port"], own["port"])
        try:
            if kind == "httpGet":
                url = f"{own.get('scheme', 'HTTP').lower()}://{LOOPBACK}:{port}{own['path']}"
                urllib.request.urlopen(url, timeout=10, context=_AS_THE_KUBELET).close()
            elif kind == "tcpSocket":
                socket.create_connection((LOOPBACK, port), 10).close()
            else:
                with grpc.insecure_channel(f"{LOOPBACK}:{port}") as channel:
                    asking = health_pb2_grpc.HealthStub(channel).Check
                    reply = asking(health_pb2.HealthCheckRequest(), timeout=10)
                return reply.status == reply.SERVING
        except (OSError, grpc.RpcError):
            return False
        return True


class LocalCluster:
    """`scratch` stands for /tmp, and must be short enough for the names of Ray's sockets."""

    def __init__(self, folder, scratch):
        self._folder, self._scratch = folder, scratch
        self._numbers = count()
        self._ports = {}  # that Services lead to: those of the newest pod
        self._secrets = {}
        self._pods = []

    def apply(self, manifests: Manifests):
        self._manifests = manifests
        for secret in manifests.of("Secret"):
            data = {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
            self._secrets[secret["metadata"]["name"]] = data
        for pod in manifests.pods().values():
            for port in pod["spec"]["containers"][0].get("ports", ()):
                self._ports.setdefault(str(port["containerPort"]), str(*free_ports(1)))

    def secret(self, key):
        return self._secrets["shoal-secrets"][key]

    def add_secret(self, name, cert, key, ca):
        files = {"tls.crt": cert, "tls.key": key, "ca.crt": ca}
        self._secrets[name] = {file: path.read_text() for file, path in files.items()}

    def start(self, component):
        spec = self._manifests.pods()[component]["spec"]
        [container] = spec["containers"]
        home = self._folder / f"{component}-{next(self._numbers)}"
        home.mkdir()
        for port in container.get("ports", ()):
            if port["name"] not in _SHARED_BY_PODS:
                self._ports[str(port["containerPort"])] = str(*free_ports(1))
        services = [service["metadata"]["name"] for service in self._manifests.of("Service")]
        replacements = dict.fromkeys(["0.0.0.0", *services], LOOPBACK) | self._ports
        volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}
        mounted = {}
        for mount in container.get("volumeMounts", ()):
            volume = volumes[mount["name"]]
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            mounted[mount["name"]] = self._folder / claim if claim else home / mount["name"]
            replacements[mount["mountPath"]] = str(mounted[mount["name"]])
        replacements.pop("/tmp", None)  # the model is there
        for name, folder in mounted.items():
            folder.mkdir(exist_ok=True)
            for file, content in self._content(volumes[name], replacements).items():
                (folder / file).write_text(content)
        container = _rewritten(container, replacements)
        programs = _OWN_PROGRAMS, Path(sys.executable).parent, Path(program("redis-server")).parent
        environment = {
            "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
            "CXX": os.environ["CXX"],
            "RAY_worker_niceness": "0",
            "TMPDIR": tempfile.mkdtemp(dir=self._scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps Ray on loopback
        }
        if component in ("head", "prefill", "decode"):  # KubeRay adds it
            environment["RAY_ADDRESS"] = f"{LOOPBACK}:{self._ports['6379']}"
        environment |= {one["name"]: self._value(one) for one in container.get("env", ())}
        self._pods.append(Pod(container, environment, home / "log", self._check_all))
        return self._pods[-1]

    def close(self):
        for pod in self._pods:
            pod.kill()

    def _check_all(self):
        """So that no pod is waited for once another, which it may need, has crashed."""
        for pod in self._pods:
            assert pod.killed or not pod.process.poll(), pod.log.read_text()

    def _content(self, volume, replacements):
        if "secret" in volume:
            data, items = (
                self._secrets[volume["secret"]["secretName"]],
                volume["secret"].get("items"),
            )
            return {one["path"]: data[one["key"]] for one in items} if items else data
        if "configMap" in volume:
            data = self._manifests.one("ConfigMap", volume["configMap"]["name"])["data"]
            return _rewritten(data, replacements)
        return {}

    def _value(self, variable):
        if "value" in variable:
            return variable["value"].replace("$$", "$")
        if variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}:
            return LOOPBACK
        source = variable["valueFrom"]["secretKeyRef"]
        return self._secrets[source["name"]][source["key"]]
