import sys

from shardline_launcher.commands.cli import main

sys.exit(main())
