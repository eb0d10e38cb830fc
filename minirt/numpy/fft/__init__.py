"""`numpy.fft` on the devices."""

import numpy

from minirt.numpy import borrowed
from minirt.numpy.fft.transforms import *

borrowed.lend(globals(), numpy.fft)
