"""llama.cpp's programs: its converter, its quantiser, and its server, through which a GGUF file is questioned."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stillhouse.errors import InputError, StillhouseError

CONVERTER = "convert_hf_to_gguf.py"
INSTALL = (
    "Install llama.cpp: conda install -c conda-forge llama.cpp=8646 (build 9222 lacks the converter). Or build "
    "https://github.com/ggml-org/llama.cpp, and add its folder and its build/bin to PATH."
)
PATIENCE = 1800  # seconds for the server to load a model, or to answer

Ask = Callable[..., Any]  # an endpoint and its arguments -> the answer


@dataclass
class LlamaCpp:
    converter: str
    server: str
    quantizer: str | None

    @classmethod
    def find(cls, quantizes: bool) -> "LlamaCpp":
        def program(name: str, mode: int = os.X_OK) -> str:
            if found := shutil.which(name, mode):
                return found
            raise InputError(f"GGUF needs llama.cpp's {name}, which is not on PATH. {INSTALL}")

        if missing := [name for name in ("gguf", "sentencepiece") if find_spec(name) is None]:
            raise InputError(f"llama.cpp's converter needs {missing[0]}. Install it: pip install 'stillhouse[gguf]'")
        server = program("llama-server")
        return cls(program(CONVERTER, os.R_OK), server, program("llama-quantize") if quantizes else None)

    def convert(self, folder: Path, file: Path, name: str, whole_tokenizer: Path | None = None) -> None:
        """`whole_tokenizer` is the folder of the one that the model's was pruned from."""
        script = ["-P", Path(__file__).with_name("convert_pruned.py"), whole_tokenizer] if whole_tokenizer else []
        command = [sys.executable, *script, self.converter, folder]
        command += ["--outfile", file, "--outtype", "f32", "--model-name", name]
        _run(command, f"{CONVERTER} cannot convert this model", "A later llama.cpp may know it; --format merged does.")

    def quantize(self, file: Path, target: Path, kind: str) -> None:
        _run([self.quantizer, file, target, kind.upper()], "llama-quantize failed", "Choose another --quantize.")

    @contextmanager
    def serving(self, file: Path, context: int) -> Iterator[Ask]:
        """On the CPU with an fp32 cache, so that only the file is judged. The port is the server's own choice."""
        key = secrets.token_hex(16)
        command = [self.server, "--model", str(file), "--host", "127.0.0.1", "--port", "0", "--jinja", "--no-warmup"]
        command += ["--ctx-size", str(context), "--parallel", "1", "--device", "none", "--flash-attn", "off"]
        command += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            command += ["--threads", threads]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        with TemporaryDirectory(prefix="stillhouse-") as folder, (log := Path(folder) / "log").open("wb") as output:
            server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment | {"LLAMA_API_KEY": key},
            )

            def ask(endpoint: str, **arguments: Any) -> Any:
                try:
                    with closing(HTTPConnection("127.0.0.1", port, PATIENCE)) as connection:
                        connection.request("POST", endpoint, json.dumps(arguments), {"Authorization": f"Bearer {key}"})
                        answer = json.loads(connection.getresponse().read().decode(errors="replace"))
                except (OSError, HTTPException, ValueError) as error:
                    raise StillhouseError(f"llama-server stopped answering: {error}\n{_end(log)}") from None
                if "error" in answer:
                    raise StillhouseError(f"llama-server fails on the export, at {endpoint}: {answer['error']}")
                return answer

            try:
                port = _port(server, log)
                yield ask
            finally:
                server.kill()
                server.wait()


def _port(server: subprocess.Popen[bytes], log: Path) -> int:
    """The server says where it listens once the model is loaded."""
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        if found := re.search(rb"listening on http://127\.0\.0\.1:(\d+)\s", log.read_bytes()):
            return int(found[1])
        time.sleep(0.05)
    raise StillhouseError(
        f"llama-server cannot load the export:\n{_end(log)}\nCheck that it is no older than {CONVERTER}."
    )


def _run(command: list[Any], failure: str, remedy: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        last = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        if done.returncode < 0:
            last, remedy = f"signal {-done.returncode} ended it", "Check that memory and the disk have room."
        raise StillhouseError(f"{failure}: {last}\n{remedy}")


def _end(log: Path) -> str:
    return "\n".join(f"  {line}" for line in log.read_text(errors="replace").strip().splitlines()[-8:])
