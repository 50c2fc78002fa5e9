from haversack.tensors import NamedTensor, largest


def test_the_layers_of_a_sequential_model_count_together_under_a_readable_name():
    [row] = largest(NamedTensor(str(index), "addmm", (8, 4), "float32", 128) for index in range(3))
    assert (row.count, row.origin) == (3, "addmm in several layers")
