"""run a dispatcher or a worker of the tf.data service, for ds.distribute()"""

import argparse
import signal
import socket

from dlimp._cli import messages, options

# A worker's port is fixed too, since only at its old address does a restart replace a lost one.
_DISPATCHER_PORT, _WORKER_PORT = 5050, 5051


def add_arguments(parser: argparse.ArgumentParser) -> None:
    roles = parser.add_subparsers(dest="role", metavar="ROLE", required=True)
    dispatcher = roles.add_parser("dispatcher", help="hands out files; a service has one")
    worker = roles.add_parser("worker", help="runs pipelines; start one on each machine")
    worker.add_argument(
        "--dispatcher",
        default=f"127.0.0.1:{_DISPATCHER_PORT}",
        metavar="HOST:PORT",
        help="default: %(default)s",
    )
    for role, port in ((dispatcher, _DISPATCHER_PORT), (worker, _WORKER_PORT)):
        role.add_argument(
            "--port",
            type=options.whole_number(0, 65535),
            default=port,
            help="0 is any free one (default: %(default)s)",
        )
        role.add_argument(
            "--expose",
            nargs="?",
            const=socket.gethostname(),
            metavar="NAME",
            help="listen on every interface, with no authentication, and go by NAME "
            "(default: this machine's host name)",
        )


def run(arguments: argparse.Namespace) -> int:
    messages.import_tensorflow_quietly("The data service")
    from dlimp._tf.service import servers

    if arguments.role == "dispatcher":
        server, address = servers.start_dispatcher(arguments.port, arguments.expose)
    else:
        server, address = servers.start_worker(
            arguments.dispatcher, arguments.port, arguments.expose
        )
    reach = "every interface, with no authentication" if arguments.expose else "loopback only"
    # An orderly stop would wait for calls that trainers keep open, and there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"{arguments.role} at {address} ({reach})", flush=True)
    server.join()
    return 0
