"""Requests to one namespace of a Kubernetes API server, with plain dicts in and out."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from roost.job._errors import JobError, SchedulerBusy, import_optional

Object = dict[str, Any]

REQUEST_SECONDS = 20
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def official_client() -> Any:
    return import_optional("kubernetes", "'kubernetes>=30'")


class Refusal(JobError):
    def __init__(self, status: int, message: str) -> None:
        remedy = {
            401: "; check the credentials in your kubeconfig",
            403: "; deploy/rbac.yaml has the role that Roost needs" * (" cannot " in message),
        }
        super().__init__(f"Kubernetes refused: {message}{remedy.get(status, '')}")
        self.status, self._message = status, message

    def __reduce__(self) -> tuple[Any, ...]:
        return Refusal, (self.status, self._message)


@contextlib.contextmanager
def ignoring_absence() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.status != 404:
            raise


def failure(status: int, body: str | bytes | None) -> Exception:
    """Returns what to raise for an answer that is no success."""
    text = body.decode(errors="replace") if isinstance(body, bytes) else body or ""
    try:
        answer = json.loads(text)
        message, reason = answer["message"], answer.get("reason")
    except (ValueError, KeyError, TypeError):
        message, reason = f"status {status} {text[:500]}".strip(), None
    # Two requests that count against one quota can conflict.
    if status in (408, 429) or status >= 500 or reason == "Conflict":
        return SchedulerBusy(f"the Kubernetes API server failed: {message}")
    return Refusal(status, message)


@dataclass(frozen=True)
class Place:
    """Where a job's objects are. `Api` fills it in, so that a change of context moves no job."""

    namespace: str | None
    kubeconfig: str | None
    context: str | None = None


class Api:
    def __init__(self, place: Place) -> None:
        self._kubernetes = official_client()
        self.configuration = self._kubernetes.client.Configuration()
        self.configuration.retries = False
        files = place.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        paths = [os.path.expanduser(name) for name in files.split(os.pathsep) if name]  # noqa: PTH111
        found = [str(Path(path).absolute()) for path in paths if Path(path).exists()]
        self.is_inside = not (found or place.kubeconfig) and "KUBERNETES_SERVICE_HOST" in os.environ
        if not (found or self.is_inside):
            raise JobError(f"there is no kubeconfig at {files}; name one with KUBECONFIG")
        try:
            self.place = self._log_in(place, os.pathsep.join(found))
        except Exception as error:  # The client has no common class for what a bad file causes.
            source = "this pod's service account" if self.is_inside else files
            # A YAML error quotes the line, which may hold a credential.
            problem = getattr(error, "problem", None) or error
            raise JobError(f"cannot log in to Kubernetes with {source}: {problem}") from None
        self._client = self._kubernetes.client.ApiClient(self.configuration).rest_client
        self._has_answered = False  # Until then, the address may simply be wrong.

    def _log_in(self, place: Place, files: str) -> Place:
        config = self._kubernetes.config
        if self.is_inside:
            config.load_incluster_config(self.configuration)
            return Place(place.namespace or _OWN_NAMESPACE.read_text().strip(), None)
        contexts, current = config.list_kube_config_contexts(files)
        name = place.context or current["name"]
        config.load_kube_config(files, name, self.configuration)
        context = next(each["context"] for each in contexts if each["name"] == name)
        return Place(place.namespace or context.get("namespace") or "default", files, name)

    def url(self, kind: str, *names: str, **query: object) -> str:
        group = "apis/batch/v1" if kind == "jobs" else "api/v1"
        path = "/".join(quote(part, safe="") for part in (str(self.place.namespace), kind, *names))
        return f"{self.configuration.host.rstrip('/')}/{group}/namespaces/{path}?{urlencode(query)}"

    def credentials(self) -> dict[str, str]:
        """Returns headers. Asking for them each time lets the client renew those that expire."""
        settings = self.configuration.auth_settings().values()
        return {each["key"]: each["value"] for each in settings if each["value"]}

    @property
    def proxy(self) -> str | None:
        """The URL of the proxy through which the official client reaches the server."""
        settings, requests = self.configuration, import_optional("requests", "requests")
        is_direct = requests.utils.should_bypass_proxies(settings.host, settings.no_proxy or "")
        return None if is_direct else settings.proxy or None

    def get(self, kind: str, name: str) -> Object:
        return self._request("GET", self.url(kind, name))

    def find(self, kind: str, **selectors: str) -> list[Object]:
        return self._request("GET", self.url(kind, **selectors))["items"] or []

    def create(self, kind: str, manifest: Object) -> Object:
        """May be repeated: the server may have made the object, though its answer was lost."""
        try:
            # Without this, the server drops a misspelt field of a template with a mere warning.
            return self._request("POST", self.url(kind, fieldValidation="Strict"), manifest)
        except Refusal as refusal:
            if refusal.status != 409:
                raise
            name = manifest["metadata"]["name"]
            if kind == "secrets":  # The role may not list these, and may only list the others.
                return self.get(kind, name)
            if not (found := self.find(kind, fieldSelector=f"metadata.name={name}")):
                raise
            return found[0]

    def patch(self, kind: str, name: str, **metadata: object) -> None:
        self._request("PATCH", self.url(kind, name), {"metadata": metadata})

    def delete(self, kind: str, *name: str, **query: object) -> None:
        """Deletes one object, or all that the query selects. They need not exist."""
        with ignoring_absence():
            self._request("DELETE", self.url(kind, *name, propagationPolicy="Background", **query))

    def _request(self, method: str, url: str, body: Object | None = None) -> Object:
        # The client's typed calls would drop fields that are newer than it, and are slow.
        form = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{form}", **self.credentials()}
        try:
            response = self._client.request(
                method, url, headers=headers, body=body, _request_timeout=REQUEST_SECONDS
            )
            status, data = response.status, response.data or response.read()
        except self._kubernetes.client.ApiException as error:
            status, data = error.status, error.body or error.reason
        except (import_optional("urllib3", "urllib3").exceptions.HTTPError, OSError) as error:
            status, data = 0, str(error)
        if not status:
            kind = SchedulerBusy if self._has_answered else ConnectionError
            raise kind(f"cannot reach Kubernetes at {self.configuration.host}: {data}")
        self._has_answered = True
        if not 200 <= status < 300:
            raise failure(status, data)
        try:
            answer: Object = json.loads(data)
        except ValueError:
            raise ConnectionError(f"{self.configuration.host} is no Kubernetes API") from None
        return answer
