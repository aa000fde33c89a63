"""An MCP server on stdio. It starts once the file `open` is in the folder that it is given."""

import asyncio
import pathlib
import sys
import time

from mcp.server.fastmcp import FastMCP

folder = pathlib.Path(sys.argv[1])
server = FastMCP("test", log_level="CRITICAL")


@server.tool()
async def quick() -> str:
    return "done"


@server.tool()
async def slow() -> str:
    (folder / "hanging").touch()
    await asyncio.Event().wait()
    return "never"


(folder / "starting").touch()
while not (folder / "open").exists():
    time.sleep(0.005)
server.run()
