"""The names that a tensorclass's field cannot have.

The list never grows, so that a new method cannot break a class that has a field of its name. There the field wins.
"""

RESERVED_NAMES = frozenset(
    """
    abs abs_ acos add add_ addcdiv addcdiv_ addcmul addcmul_ all amax amin any apply apply_ asin atan atan2
    auto_batch_size_ batch_dims batch_size bfloat16 bitwise_and bitwise_not bitwise_or bitwise_xor bool ceil ceil_
    chunk clamp clamp_ clamp_max clamp_max_ clamp_min clamp_min_ clear clear_device_ clip clone consolidate
    contiguous copy copy_ cos cos_ cosh cpu create_nested cuda del_ detach device dim div div_ double dtype empty
    entry_class eq erf erfc exclude exp exp_ expand expm1 expm1_ fill_ flatten flatten_keys flip float floor floor_
    floor_divide fmod frac freeze from_dict from_rows from_tensordict gather ge get get_at get_item_shape
    get_non_tensor grad gt half int is_empty is_locked is_memmap is_shared isclose isfinite isinf isnan items keys
    le lerp lerp_ lgamma load_memmap load_state_dict lock_ log log10 log1p log1p_ log2 log_ logical_and logical_not
    logical_or logical_xor long lt masked_fill masked_fill_ masked_select masked_select_ maximum mean memmap memmap_
    memmap_like minimum movedim mro mul mul_ named_apply names nan_to_num nan_to_num_ narrow ndim ndimension ne neg
    neg_ new_zeros norm normal_ numel numpy permute pin_memory pop pow pow_ reciprocal reciprocal_ relu remainder
    rename rename_key rename_key_ repeat repeat_interleave requires_grad requires_grad_ reshape roll round round_
    rsqrt rsqrt_ select set set_ set_at_ set_default set_non_tensor setdefault shape share_memory_ sigmoid sigmoid_
    sign sign_ sin sin_ sinh size sorted_keys split sqrt sqrt_ square squeeze state_dict std sub sub_ sum tan tanh
    tanh_ thaw to to_dict to_padded_tensor to_tensordict transpose trunc trunc_ unbind unflatten unflatten_keys
    uniform_ unlock_ unsqueeze update update_ update_at_ values var view where zero_
    """.split()
)
