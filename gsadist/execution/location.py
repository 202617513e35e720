"""Where a store lives, and its Zarr groups and arrays: what every kind of store shares."""

import importlib.metadata
import json
import os
import platform
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import fsspec
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from gsadist.errors import DamagedStoreError, GsadistError, InputError, require
from gsadist.schema import digest
from gsadist.version import __version__

FORMAT = 1
LEASE = "writer.json"
_REQUESTS = 8
_LIBRARIES = ("numpy", "scipy", "llvmlite", "dask", "distributed", "zarr", "xarray")

StorePath = str | os.PathLike[str]
Variables = Mapping[str, tuple[Sequence[str], Any]]


class Location:
    def __init__(self, store: StorePath):
        if not isinstance(store, str | os.PathLike):
            raise InputError(f"Expected a store's path or URL, not {type(store).__name__}.")
        url = os.fspath(store)
        self.path: str
        self.is_local = "://" not in url or url.startswith("file://")
        if not self.is_local and urlsplit(url).password:
            raise InputError(
                "The store's URL holds a password. Put credentials in the environment."
            )
        if url.startswith("s3://"):
            require("s3fs", "s3")
        try:
            self.fs, self.path = (
                fsspec.url_to_fs(url) if "://" in url else (fsspec.filesystem("file"), "")
            )
        except (ValueError, ImportError) as error:
            raise InputError(f"Cannot use the store {url}: {error}.") from None
        self.path = (self.path or os.path.abspath(os.path.expanduser(url))).rstrip("/")
        self.url = self.path if self.is_local else url.rstrip("/")

    def __str__(self) -> str:
        return self.url

    def sibling(self, suffix: str) -> str:
        return f"{self.url.removesuffix('.zarr')}-{suffix}.zarr"

    @contextmanager
    def guard(self, action: str) -> Iterator[None]:
        """Report a failing disk or server as that, and never as damage or as missing data."""
        try:
            yield
        except Exception as error:
            if not (
                isinstance(error, OSError) or type(error).__module__.startswith(("boto", "aio"))
            ):
                raise
            raise GsadistError(
                f"Cannot {action} {self}: {getattr(error, 'strerror', None) or error}. Finished "
                "runs are kept; run the same command again once this is put right."
            ) from None

    @cached_property
    def _zarr(self) -> Any:
        if self.is_local:
            return zarr.storage.LocalStore(self.path)
        return zarr.storage.FsspecStore.from_url(self.url)

    def damaged(self, what: str) -> DamagedStoreError:
        return DamagedStoreError(f"The store {self} is damaged: {what}")

    def read_json(self, name: str) -> Any:
        """None if the file is missing."""
        with self.guard("read"):
            try:
                return json.loads(self.fs.cat_file(f"{self.path}/{name}"))
            except (FileNotFoundError, NotADirectoryError):
                return None

    def attributes(self) -> dict[str, Any] | None:
        """The root's attributes, or None if nothing of value is here yet."""
        try:
            root = self.read_json("zarr.json")
            attributes = None if root is None else dict(root.get("attributes", {}))
        except (ValueError, AttributeError, TypeError):
            raise self.damaged("its zarr.json cannot be read. Restore it from a copy.") from None
        if attributes is None and self._is_vacant():
            return None
        if attributes is None or "gsadist_format" not in attributes:
            raise InputError(f"{self} exists but is not a gsadist store. Choose another path.")
        if attributes["gsadist_format"] != FORMAT:
            raise InputError(
                f"{self} has store format {attributes['gsadist_format']!r}, and this gsadist "
                f"({__version__}) reads format {FORMAT}. Upgrade gsadist."
            )
        return attributes if "study" in attributes else None

    def open(self, kind: str) -> dict[str, Any]:
        """The attributes of an existing store of that kind."""
        attributes = self.attributes()
        if attributes is None:
            command = "run" if kind == "sensitivity" else "calibrate"
            raise InputError(f"There is no store at {self}. `gsadist {command}` makes one.")
        if attributes.get("checksum") != _checksum(attributes):
            raise self.damaged("its zarr.json fails its checksum. Restore it from a copy.")
        if attributes["kind"] != kind:
            raise InputError(f"{self} is a {attributes['kind']} store, not a {kind} store.")
        return attributes

    def _is_vacant(self) -> bool:
        with self.guard("read"):
            self.fs.invalidate_cache()
            names = [name.rsplit("/", 1)[-1] for name in self._list(self.path)]
        return all(name.startswith(LEASE) or name.endswith(".partial") for name in names)

    def begin(self) -> None:
        """Mark the place as ours. It counts as empty until `commit` records a study."""
        with self.guard("write to"):
            self._write_root({"gsadist_format": FORMAT})

    def _write_root(self, attributes: dict[str, Any], **more: Any) -> None:
        root = {"zarr_format": 3, "node_type": "group", "attributes": attributes} | more
        self.write_json("zarr.json", root)

    def write_json(self, name: str, content: Any) -> None:
        """Whole or not at all."""
        target, data = f"{self.path}/{name}", json.dumps(content, indent=1).encode()
        if not self.is_local:
            self.fs.pipe_file(target, data)
            return
        os.makedirs(self.path, exist_ok=True)
        temporary = f"{target}.{uuid.uuid4().hex}.partial"
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            if os.path.exists(temporary):
                os.remove(temporary)

    def commit(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Record the root's attributes and the metadata of their `groups`, in one write."""
        attributes = json.loads(json.dumps({"gsadist_format": FORMAT} | attributes))
        attributes["checksum"], groups = _checksum(attributes), attributes["groups"]
        with self.guard("write to"):
            self.fs.invalidate_cache()
            # Zarr's own consolidation is a second write, and would take in half-made groups.
            folders = [path for name in groups for path in self._list(f"{self.path}/{name}")]
            nodes = [*groups, *sorted("/".join(path.split("/")[-2:]) for path in folders)]
            try:
                found = {node: self.read_json(f"{node}/zarr.json") for node in nodes}
            except ValueError:
                raise self.damaged("a zarr.json cannot be read. Restore it from a copy.") from None
            metadata = {node: document for node, document in found.items() if document}
            inline = {"kind": "inline", "must_understand": False, "metadata": metadata}
            self._write_root(attributes, consolidated_metadata=inline)
        return attributes

    def _list(self, path: str) -> list[str]:
        try:
            return self.fs.ls(path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def array(self, path: str) -> zarr.Array:
        with self.guard("read"):
            try:
                array = zarr.open_array(self._zarr, path=path, mode="r+", zarr_format=3)
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                raise self.damaged(
                    f"{path}/zarr.json is missing or unreadable. Restore it from a copy."
                ) from None
        # Otherwise a chunk of failed runs, all NaN, would look like one that was never written.
        return array.with_config({"write_empty_chunks": True})

    def read(self, array: zarr.Array, region: Any = ...) -> np.ndarray:
        with self.guard("read"):
            try:
                return np.asarray(array[region])
            except (ValueError, RuntimeError):
                raise self.damaged(
                    f"a chunk of {array.path} fails its checksum. Run `gsadist verify --repair`."
                ) from None

    def write(self, array: zarr.Array, region: Any, values: np.ndarray) -> None:
        with self.guard("write to"):
            array[region] = values

    def each(self, action: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> list[Any]:
        """`read` or `write` for several arrays: at once where each waits for a network."""
        if self.is_local:
            return [action(*job) for job in jobs]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            return list(pool.map(lambda job: action(*job), jobs))

    def create_array(
        self,
        path: str,
        dims: Sequence[str],
        shape: Sequence[int],
        chunks: Sequence[int],
        dtype: Any = float,
        **attributes: Any,
    ) -> zarr.Array:
        """Every chunk has a checksum. Doubles hardly compress, so they are left as they are."""
        return zarr.create_array(
            self._zarr,
            name=path,
            shape=tuple(shape),
            chunks=tuple(max(size, 1) for size in chunks),
            dtype=dtype,
            fill_value=np.nan if dtype is float else None,
            compressors=Crc32cCodec() if dtype is float else ZstdCodec(level=1, checksum=True),
            dimension_names=tuple(dims),
            attributes=attributes,
            chunk_key_encoding={"name": "default", "separator": "."},
            config={"write_empty_chunks": True},
            overwrite=True,
        )

    def write_group(
        self, name: str, variables: Variables, coords: Mapping[str, Any], **attributes: Any
    ) -> None:
        """Replace a group with small arrays, in a form that xarray opens."""
        with self.guard("write to"):
            zarr.create_group(self._zarr, path=name, attributes=attributes, overwrite=True)
        self.write_arrays(name, variables, coords)

    def write_arrays(self, name: str, variables: Variables, coords: Mapping[str, Any]) -> None:
        with self.guard("write to"):
            labels = {dim: ((dim,), values) for dim, values in coords.items()}
            for key, (dims, values) in {**labels, **variables}.items():
                values = np.asarray(values)
                dtype = {"f": float, "U": str, "O": str}.get(values.dtype.kind, values.dtype)
                array = self.create_array(f"{name}/{key}", dims, values.shape, values.shape, dtype)
                array[...] = values.astype(object) if dtype is str else values

    def open_dataset(self, group: str) -> Any:
        import xarray as xr

        with self.guard("read"):
            return xr.open_zarr(self._zarr, group=group, consolidated=True, zarr_format=3)

    def load_dataset(self, group: str) -> Any:
        """A group from `write_group`, in memory. Each of its arrays has one chunk."""
        try:
            with self.guard("read"):
                dataset = self.open_dataset(group).load(scheduler="synchronous")
                self.fs.invalidate_cache()
                if all(
                    len(self._list(f"{self.path}/{group}/{name}")) > 1 for name in dataset.variables
                ):
                    return dataset
        except (ValueError, RuntimeError, KeyError):
            pass
        raise self.damaged(f"part of its group {group} is missing or fails its checksum.")


def array_digest(arrays: list[np.ndarray]) -> str:
    """Catches a missing chunk, which would read as NaN."""
    return digest([zlib.crc32(np.nan_to_num(x, nan=-1.0).tobytes()) for x in arrays])


def _checksum(attributes: dict[str, Any]) -> str:
    return digest({key: value for key, value in attributes.items() if key != "checksum"})


def versions() -> dict[str, str]:
    own = {"gsadist": __version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _LIBRARIES}
