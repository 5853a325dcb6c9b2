from probe_fixtures import *  # noqa: F403
