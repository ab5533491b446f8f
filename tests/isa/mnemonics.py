"""Many instructions have another name on other GPUs. Each is defined under that of gfx942."""

import re

from tests.isa.code_object import Fault
from tests.isa.wave import DECODERS

_RENAMED = {
    r"^(v_\w+)_nc_": r"\1_",
    r"^v_add_co_ci": "v_addc_co",
    r"^v_sub(rev)?_co_ci": r"v_subb\1_co",
    r"^s_add_co_ci": "s_addc",
    r"^s_sub_co_ci": "s_subb",
    r"^(s_add|s_addk|s_sub|v_mad)_co_": r"\1_",
    r"_num_": "_",
    r"^s_(and|or)_not0": r"s_\1n1",
    r"^s_(and|or)_not1": r"s_\1n2",
    r"^s_ctz": "s_ff1",
    r"^s_clz_i32_u": "s_flbit_i32_b",
    r"^s_cls": "s_flbit",
    r"^v_ctz_i32": "v_ffbl",
    r"^v_clz_i32": "v_ffbh",
    r"^v_cls": "v_ffbh",
    r"^ds_load": "ds_read",
    r"^ds_store": "ds_write",
    r"_2addr_stride64": "2st64",
    r"_2addr": "2",
    r"^(v_mfma_\w+x\d+)(b?f16|i8)(_1k)?$": r"\1_\2",  # gfx90a's
}


def decoder_of(name):
    if name not in DECODERS:
        for new, old in _RENAMED.items():
            name = re.sub(new, old, name)
    if name not in DECODERS:
        raise Fault("unknown opcode")
    return DECODERS[name]
