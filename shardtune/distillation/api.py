"""What distill.py uses of this package. These names stay: see docs/api.md."""

from shardtune.distillation.options import DistillOptions
from shardtune.distillation.student import DistillFootprint, Student, prove_fast_paths
from shardtune.distillation.teacher import Teacher, find_teacher
