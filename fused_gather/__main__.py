"""python -m fused_gather demo | info"""

import argparse

from fused_gather._cli import demo, info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fused_gather")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo_help = "compile the reference model on 2 ranks (or torchrun's), stock beside fused"
    commands.add_parser("demo", help=demo_help).set_defaults(run=demo.main)
    commands.add_parser("info", help="print what a bug report needs").set_defaults(run=info.main)
    parser.parse_args().run()


if __name__ == "__main__":
    main()
