"""The example manifests: valid for their schemas, and enough to train with the environment that they would set."""

import re
from pathlib import Path

import kubernetes.client
import kubernetes_validate
import pytest
import yaml
from kubeflow.training import models

from starting.network import CONTAINER, connected_hosts, needs_namespaces
from starting.tasks import SCRIPT, SECRET, Tasks, assert_match_one_process, tf_config

EXAMPLES = Path(__file__).parents[2] / "examples" / "kubernetes"
VERSION = kubernetes_validate.latest_version()


def load(name):
    return {document["kind"]: document for document in yaml.safe_load_all((EXAMPLES / name).read_text())}


def validate(document):
    kubernetes_validate.validate(document, VERSION, strict=True)


def validate_as(kind, value):
    """Against the types in Kubeflow's SDK, which are generated from the operator's OpenAPI schema."""
    if kind == "V1PodTemplateSpec":
        validate({"apiVersion": "v1", "kind": "PodTemplate", "template": value})
    elif entries := re.fullmatch(r"dict\(str, (\w+)\)", kind):
        for entry in value.values():
            validate_as(entries[1], entry)
    elif kind in ("str", "int", "bool"):
        assert type(value).__name__ == kind
    else:
        model = getattr(models if kind.startswith("Kubeflow") else kubernetes.client, kind)
        fields = {key: field for field, key in model.attribute_map.items()}
        model(**{fields[key]: entry for key, entry in value.items()})  # It refuses to lack a required field.
        for key, entry in value.items():
            validate_as(model.openapi_types[fields[key]], entry)


def test_the_indexed_job_fits_its_schemas():
    documents = load("indexed-job.yaml")
    validate(documents["Service"])
    validate(documents["Job"])
    documents["Job"]["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(documents["Job"])


def test_the_tfjob_fits_its_schema():
    job = load("tfjob.yaml")["TFJob"]
    validate_as("KubeflowOrgV1TFJob", job)
    job["spec"]["tfReplicaSpecs"]["PS"]["replica"] = 1
    with pytest.raises(KeyError, match="replica"):
        validate_as("KubeflowOrgV1TFJob", job)


def test_every_pod_has_shared_memory_beyond_a_containers_default():
    replicas = load("tfjob.yaml")["TFJob"]["spec"]["tfReplicaSpecs"].values()
    for owner in (load("indexed-job.yaml")["Job"]["spec"], *replicas):
        pod = owner["template"]["spec"]
        (name,) = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
        assert {"name": name, "emptyDir": {"medium": "Memory"}} in pod["volumes"]


class Pod:
    def __init__(self, name, dns, spec, environ=(), fields=()):
        self.name, self.dns, self.spec, self.environ, self.fields = name, dns, spec, dict(environ), dict(fields)

    def start(self, tasks, host, **more):
        """As the kubelet would, but for the image, and with folders of the test in place of the mounts."""
        (container,) = self.spec["containers"]
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        folders = {}
        for mount in container["volumeMounts"]:
            volume = volumes[mount["name"]]
            name = (
                f"{self.name}-{mount['name']}" if "emptyDir" in volume else volume["persistentVolumeClaim"]["claimName"]
            )
            folders[mount["mountPath"]] = tasks.folder / name
            folders[mount["mountPath"]].mkdir(exist_ok=True)

        def mounted(text):
            return re.sub(r"^/\w+", lambda match: str(folders[match[0]]), text)

        environ = {entry["name"]: mounted(self._value(entry)) for entry in container["env"]}
        assert container["command"][:2] == ["python", "train.py"]
        command = [*host.enter, *CONTAINER, *SCRIPT, *map(mounted, container["command"][2:])]
        return tasks.start(command, self.environ | environ | more)

    def _value(self, entry):
        match entry:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return self.fields[path]
            case {"valueFrom": {"secretKeyRef": {"name": "paceline", "key": "secret"}}}:
                return SECRET["PACELINE_SECRET"]
        return entry["value"]


def tfjob_pods():
    """The operator gives each replica a Service of its name, and lists them all in TF_CONFIG."""
    job = load("tfjob.yaml")["TFJob"]
    replicas, jobs = [], {}
    for kind, replica in job["spec"]["tfReplicaSpecs"].items():
        spec = replica["template"]["spec"] | {"restartPolicy": replica["restartPolicy"]}
        (container,) = (container for container in spec["containers"] if container["name"] == "tensorflow")
        (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == "tfjob-port")
        for index in range(replica["replicas"]):
            name = f"{job['metadata']['name']}-{kind.lower()}-{index}"
            jobs.setdefault(kind.lower(), []).append(f"{name}.default.svc:{port}")
            replicas.append((name, spec, kind.lower(), index))
    return [Pod(name, f"{name}.default.svc", spec, tf_config(jobs, *task)) for name, spec, *task in replicas]


def indexed_pods():
    """A pod has a name in DNS if a headless Service that is named as its subdomain selects it."""
    documents = load("indexed-job.yaml")
    service, name, job = documents["Service"], documents["Job"]["metadata"]["name"], documents["Job"]["spec"]
    spec = job["template"]["spec"]
    assert (service["metadata"]["name"], service["spec"]["clusterIP"]) == (spec["subdomain"], "None")
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": name}
    assert (job["completionMode"], job["parallelism"]) == ("Indexed", job["completions"])
    uid = {"metadata.labels['batch.kubernetes.io/controller-uid']": "3f1c"}
    annotation = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    return [
        Pod(f"{name}-{index}", f"{name}-{index}.{spec['subdomain']}", spec, fields=uid | {annotation: str(index)})
        for index in range(job["completions"])
    ]


def schedule(tasks, pods):
    hosts = connected_hosts(tasks, [pod.name for pod in pods])
    for host in hosts:
        for pod, other in zip(pods, hosts, strict=True):
            host.learn(pod.dns, other.ip)
    return list(zip(pods, hosts, strict=True))


@needs_namespaces
@pytest.mark.parametrize("pods", [pytest.param(tfjob_pods, marks=pytest.mark.slow), indexed_pods])
def test_the_pods_match_one_process_and_all_complete(tmp_path, pods):
    with Tasks(tmp_path) as tasks:
        assert_match_one_process([pod.start(tasks, host) for pod, host in schedule(tasks, pods())], "sync")


@needs_namespaces
@pytest.mark.slow
def test_the_job_goes_on_when_the_chiefs_container_is_restarted(tmp_path):
    with Tasks(tmp_path) as tasks:
        (chief, host), *others = schedule(tasks, tfjob_pods())
        survivors = [pod.start(tasks, their_host) for pod, their_host in others]
        chief.start(tasks, host, DIE=f"0:8:{tmp_path / 'died'}").finish(137)
        assert chief.spec["restartPolicy"] == "OnFailure"
        assert_match_one_process([chief.start(tasks, host), *survivors], "sync")
