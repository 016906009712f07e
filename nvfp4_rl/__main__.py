import sys

from nvfp4_rl.commands.main import nvfp4_rl

sys.exit(nvfp4_rl())
