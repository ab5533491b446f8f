"""Segment GEMM. Its public names are `sparge.segment_gemm` and `sparge.SegmentGEMMWrapper`."""
