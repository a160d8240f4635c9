"""What differs between the releases of Triton that mixmul supports, 3.6 to 3.8."""

import triton

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])

# gfx1250's WMMA for INT8 and 16 bits. Before it, those GEMMs run on the vector units.
UNSCALED_WMMA = RELEASE >= (3, 7)
# The targets on which a tensor descriptor from the host becomes a copy by the hardware: TMA, or AMD's TDM.
# Before 3.8 a copy names the cluster's shared memory, which on sm_120 makes it a call into the driver's library.
DESCRIPTORS = ("sm_90", "sm_100", "sm_120", "gfx1250") if RELEASE >= (3, 8) else ("sm_90", "sm_100")
# The AMD targets whose loads go straight to LDS. On the others, one stage of the pipeline waits in registers.
LOADS_TO_LDS = ("gfx950", "gfx1250") if RELEASE >= (3, 8) else ()
# The targets of the kernel in `gluon`, which needs that language's clusters and tensor loads.
GLUON = ("gfx1250",) if RELEASE >= (3, 8) else ()
# Whether Hopper multiplies a tile of 8 tokens by mma.sync. From 3.8 it is wgmma, whose fixed cost they do not repay.
HOPPER_BY_WARP = RELEASE < (3, 8)
# Whether a lane of mma.sync gets dequantised four-bit weights four neighbours at a time, as it does bytes, and not two.
NIBBLES_IN_FOURS = RELEASE < (3, 8)
