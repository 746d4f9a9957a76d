"""Kubernetes objects: a JobSet, a server, and a queue of Kueue's."""

from typing import Any

from torch_torus._launch.job import SECONDS_TO_SAVE, SERVER_PORT, Job, literal

_Object = dict[str, Any]
_TPU = "google.com/tpu"
_KUEUE = "kueue.x-k8s.io"
_MOST_RESTARTS = 10


def _object(api: str, kind: str, name: str, spec: _Object, **metadata: _Object) -> _Object:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def _is_scheduled(job: Job) -> bool:
    """By the Dynamic Workload Scheduler, which starts all hosts at once."""
    return job.capacity == "flex-start" and job.queue is not None


def _node_labels(job: Job) -> dict[str, str]:
    labels = {"tpu-accelerator": job.names.label, "tpu-topology": job.target.topology}
    if job.capacity != "on-demand":
        labels[job.capacity] = "true"
    if _is_scheduled(job):
        labels["queued"] = "true"
    placed = {"cloud.google.com/placement-policy-name": job.placement_policy}
    named = {f"cloud.google.com/gke-{key}": value for key, value in labels.items()} | placed
    return {key: value for key, value in named.items() if value}


def _container(job: Job) -> _Object:
    chips = {_TPU: str(job.chips_on_host)}
    plain = [{"name": name, "value": literal(value)} for name, value in job.environ.items()]
    secret = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": job.name, "key": name}}}
        for name in job.secrets
    ]
    return {
        "name": "torus",
        "image": job.need(job.image, "--image"),
        "command": list(map(literal, job.command)),
        "env": [*plain, *secret],
        "resources": {"limits": chips, "requests": chips},
        "securityContext": {"privileged": True},
    }


def _pod(job: Job) -> _Object:
    taints = [_TPU, *["cloud.google.com/gke-queued"] * _is_scheduled(job)]
    container, metadata = _container(job), {}
    spec = {
        "nodeSelector": _node_labels(job),
        "tolerations": [{"key": x, "operator": "Exists", "effect": "NoSchedule"} for x in taints],
        "terminationGracePeriodSeconds": SECONDS_TO_SAVE,
        "containers": [container],
    }
    if job.service_account:
        spec["serviceAccountName"] = job.service_account
    if job.bucket:
        attributes = {"bucketName": job.bucket, "mountOptions": "implicit-dirs"}
        source = {"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": attributes}
        spec["volumes"] = [{"name": "bucket", "csi": source}]
        container["volumeMounts"] = [{"name": "bucket", "mountPath": job.mount}]
        metadata["annotations"] = {"gke-gcsfuse/volumes": "true"}
    return {"metadata": metadata, "spec": spec}


def job_set(job: Job) -> _Object:
    annotations = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    if _is_scheduled(job):
        annotations[f"provreq.{_KUEUE}/maxRunDurationSeconds"] = str(3600 * job.max_hours)
    labels = {f"{_KUEUE}/queue-name": job.queue} if job.queue else {}
    pod = _pod(job)
    pod["spec"].update(restartPolicy="Never", hostNetwork=True, dnsPolicy="ClusterFirstWithHostNet")
    hosts = dict.fromkeys(["parallelism", "completions"], job.target.hosts)
    template = {"spec": {**hosts, "completionMode": "Indexed", "backoffLimit": 0, "template": pod}}
    spec = {
        "failurePolicy": {"maxRestarts": _MOST_RESTARTS},
        "replicatedJobs": [{"name": "slice", "replicas": 1, "template": template}],
    }
    api = "jobset.x-k8s.io/v1alpha2"
    return _object(api, "JobSet", job.name, spec, labels=labels, annotations=annotations)


def server(job: Job) -> list[_Object]:
    labels, pod = {"app": job.name}, _pod(job)
    pod["metadata"]["labels"] = labels
    probe = {"httpGet": {"path": "/health", "port": SERVER_PORT}}
    container = pod["spec"]["containers"][0]
    container["readinessProbe"] = probe
    # vLLM's processes talk through more shared memory than a container is given.
    pod["spec"].setdefault("volumes", []).append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    container.setdefault("volumeMounts", []).append({"name": "shm", "mountPath": "/dev/shm"})
    deployment = {"replicas": 1, "selector": {"matchLabels": labels}, "template": pod}
    return [
        _object("apps/v1", "Deployment", job.name, deployment),
        _object("v1", "Service", job.name, {"selector": labels, "ports": [{"port": SERVER_PORT}]}),
    ]


def queue(job: Job) -> list[_Object]:
    """It admits one slice of this kind at a time."""
    name = job.need(job.queue, "--queue")
    quotas = {_TPU: str(job.target.chips), "cpu": "1M", "memory": "1Pi", "ephemeral-storage": "1Pi"}
    resources = [{"name": key, "nominalQuota": quota} for key, quota in quotas.items()]
    group = {"coveredResources": list(quotas), "flavors": [{"name": name, "resources": resources}]}
    specs: dict[str, _Object] = {
        "ResourceFlavor": {"nodeLabels": _node_labels(job)},
        "ClusterQueue": {"namespaceSelector": {}, "resourceGroups": [group]},
        "LocalQueue": {"clusterQueue": name},
    }
    if _is_scheduled(job):
        specs["ClusterQueue"]["admissionChecksStrategy"] = {"admissionChecks": [{"name": name}]}
        specs["ProvisioningRequestConfig"] = {
            "provisioningClassName": "queued-provisioning.gke.io",
            "managedResources": [_TPU],
        }
        specs["AdmissionCheck"] = {
            "controllerName": f"{_KUEUE}/provisioning-request",
            "parameters": {"apiGroup": _KUEUE, "kind": "ProvisioningRequestConfig", "name": name},
        }
    return [_object(f"{_KUEUE}/v1beta2", kind, name, spec) for kind, spec in specs.items()]
