# The MILTS paper's recipe on the colorectal tiles, shortened for a CPU: 3 epochs, not 30, on small tiles. Batches
# are of 64 at a learning rate of 0.002, not of 512 at 0.01, which would leave 12 steps in all.
extends: crc_milts.yaml
tiling: {tile_px: 96}
milts: {epochs: 3, consistency: 100, consistency_ramp: 0}
mil: {baselines: [teacher_student_mean]}
