"""The code of 0.2.0, taken from the repository's history, for record.py."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMIT = "6ea4fe2c61f0856334972cd420a89bb4d35b9148"


def in_history():
    """False in a shallow clone or an unpacked archive. Where tools are required, a broken git raises."""
    if not (ROOT / ".git").exists():
        return False
    try:
        subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    except (OSError, subprocess.CalledProcessError):
        if os.environ.get("SOLOQ_REQUIRE_TOOLS") == "1":
            raise
        return False
    return not subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode


def environment(folder):
    """Unpack the release into `folder`. Returns the environment in which Python imports it as soloq."""
    packed = subprocess.run(["git", "archive", COMMIT, "src"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        for member in archive:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return {**os.environ, "PYTHONPATH": str(folder / "src")}


def is_imported():
    """Whether this process runs the release, and not the working tree."""
    import soloq

    return not Path(soloq.__file__).is_relative_to(ROOT / "src")
