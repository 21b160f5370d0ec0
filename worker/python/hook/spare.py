"""The program of a Python server's warm spare. Its arguments are those of the server's Python."""

import os
import sys

sys.path.insert(0, os.path.dirname(__file__))
from ringkeeper_hook.parked_server import main

main()
