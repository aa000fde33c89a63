"""Start the service on two workers, with a Redis of its own."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import uvicorn

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    if not shutil.which("redis-server"):
        sys.exit("redis-server is not on PATH. Install it, or use `make service`.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REDIS_URL"] = f"unix://{folder}/redis"
        command = ["redis-server", "--port", "0", "--unixsocket", f"{folder}/redis", "--dir", folder, "--save", ""]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as redis:
            try:
                print(f"Try: curl -N -X POST http://127.0.0.1:{port}/customers/acme/runs/1", flush=True)
                uvicorn.run("app:app", app_dir=str(Path(__file__).parent), port=port, workers=2)
            finally:
                redis.terminate()
