"""Unpacks conda-forge's Python for Windows: ``python windows_python.py VERSION FOLDER``."""

import asyncio
import os
import sys

import rattler


async def unpack(version, folder):
    windows = rattler.Platform("win-64")
    packages = await rattler.solve(["conda-forge"], [f"python {version}.*"], platforms=[windows, "noarch"])
    await rattler.install(packages, folder, platform=windows, show_progress=False)


if __name__ == "__main__":
    asyncio.run(unpack(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can abort an interpreter that shuts down in the usual way.
