from tests.support.environment import use_virtual_cpus

use_virtual_cpus()
