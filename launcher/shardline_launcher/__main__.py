import sys

from shardline_launcher.cli import main

sys.exit(main())
