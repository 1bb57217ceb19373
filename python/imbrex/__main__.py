import sys

from imbrex._command import main

sys.exit(main())
