"""Run a script that may write no file of over so many bytes: with_file_limit.py BYTES SCRIPT [FLAG...]"""

import resource
import runpy
import sys

limit, sys.argv = int(sys.argv[1]), sys.argv[2:]
resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
runpy.run_path(sys.argv[0], run_name="__main__")
