"""Loads the design onto its board. A bundle carries this script as flash.py, beside its data."""

import argparse
from pathlib import Path

from nearfab.core.errors import NearfabError
from nearfab.toolchain.loader import LOADER_FILE, LoadPlan

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description="Load the design onto the board.")
    parser.add_argument(
        "--to", choices=("ram", "flash"), help="default: RAM, where the board allows it"
    )
    target = parser.parse_args().to
    try:
        print(LoadPlan.read(HERE / LOADER_FILE).load(HERE, target))
    except NearfabError as error:
        parser.exit(error.exit_status, f"{error}\n")


if __name__ == "__main__":
    main()
