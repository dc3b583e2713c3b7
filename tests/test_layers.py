import pytest
import torch

from gpuconv.check import calls
from gpuconv.check.coverage import SMALL_LAYERS
from gpuconv.check.operands import make_operands
from gpuconv.layers.case import Case, cases_of
from gpuconv.layers.layer import CLASSES, Layer
from gpuconv.layers.reader import parse_shape, read_layers

STEM = Layer("conv2d", n=2, c=3, h=9, w=9, k=8, kh=3, kw=3, ph=1, pw=1, bias=True, model="net")


def read(tmp_path, text):
    path = tmp_path / "net.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_layers(path)


def test_the_built_in_set_has_every_class_with_batch_one_and_odd_sizes():
    layers = read_layers()
    assert {layer.class_ for layer in layers} == set(CLASSES)
    assert sum(layer.count for layer in layers if layer.model == "resnet50" and layer.convolves) == 53
    assert any(layer.n == 1 and layer.model.startswith("resnet50") for layer in layers)
    assert any(layer.h % 2 and layer.w % 2 and layer.h != layer.w for layer in layers)


def test_a_layer_prints_as_a_shape_that_reads_back():
    for layer in read_layers(SMALL_LAYERS):
        assert repr(parse_shape(str(layer))) == repr(layer)


def test_a_shape_implies_what_pytorch_does():
    assert parse_shape("max_pool2d c=4 h=8 kh=2 kw=3") == Layer("max_pool2d", 1, 4, 8, 8, 4, 2, 3, sh=2, sw=3)
    assert parse_shape("Conv2d c=4, h=8, kernel = 3, stride=2") == Layer("conv2d", 1, 4, 8, 8, 4, 3, 3, sh=2, sw=2)


@pytest.mark.parametrize(
    "text",
    [
        "op,n,c,h,k,kh,ph,bias,notes\nconv2d,2,3,9,8,3,1,1,the first layer\n",
        "\ufeffOp;N;C;H;K;KH;PH;Bias\r\nConv2d;2;3;9,0;8;3;1;TRUE\r\n;;;;;;;\r\n",
        "My layers\n\nop\tn\tc\th\tk\tkh\tph\tbias\n# the stem\nconv2d\t2.0\t3\t9\t8\t3\t1\tyes",
        'op, n, c, h, w, k, kh, extra,\n"conv2d", 2, 3, 9, , 8, 3, "ph=1 bias=1",\n',
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, text):
    assert read(tmp_path, text) == [STEM]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no header"),
        ("op,c,h,kh\n", "no layers"),
        ("op,c,h,kh".encode("utf-16"), "not UTF-8"),
        ("op,c,h,kh\nconv3d,3,9,3", "line 2: op is 'conv3d'"),
        ("op,c,h,kh\n\nconv2d,1.000,9,3", "line 3: c is '1.000'"),
        ("op,c,h,kh\nconv2d,1,024,9,3", "column that the header does not name"),
        ("op,c,h,kh,ph\nconv2d,3,9,3", "has 4 cells"),
        ("op,c,h,kh,strid\nconv2d,3,9,3,2", "'strid' is not a property"),
        ("op,c,h,kh,kernel\nconv2d,3,9,3,5", "kh is given twice"),
        ("op,c,h,kh\nconv2d,3,,3", "needs a value for h"),
        ("op,c,h,kh\nconv2d,3,0,3", "h is 0"),
        ("op,c,h,kh\nconv2d,3,2,3", "more than the padded 2x2 input"),
        ("op,c,h,kh,groups\nconv2d,3,9,3,2", "must divide"),
        ("op,c,h,kh,bias\nconv2d,3,9,3,maybe", "write 1 or 0"),
        ("op,c,h,kh,activation\nconv2d,3,9,3,tanh", "activation is 'tanh'"),
        ("op,c,h,kh,dh\navg_pool2d,3,9,3,2", "avg_pool2d has no such option"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_work_counts_each_tensor_once():
    case = Case(STEM, "fprop", "tf32")
    assert case.flops == 2 * (2 * 8 * 9 * 9) * 27
    assert case.bytes == 4 * (2 * 3 * 81 + 8 * 27 + 8 + 2 * 8 * 81)


def test_only_the_passes_and_dtypes_that_exist_become_cases():
    cases = cases_of([parse_shape("adaptive_avg_pool2d c=4 h=8 kh=1")], precisions=["tf32", "float32", "int8"])
    assert {case[1:3] for case in cases} == {("fprop", "float32"), ("dgrad", "float32")}
    (fused,) = cases_of([parse_shape("conv2d c=4 h=8 kh=1")], ["fused"], ["float16"], ["nchw"])
    assert (fused.layer.bias, fused.layer.activation) == (True, "relu")


def test_terms_is_never_less_than_the_terms_of_a_sum():
    """The error bound rests on it. On ones, a convolution counts its own terms."""
    for case in cases_of(read_layers(SMALL_LAYERS), ["fprop", "dgrad", "wgrad"], ["float32"], ["nchw"]):
        layer = case.layer
        if layer.convolves and not (layer.has_epilogue or layer.padding_mode != "zeros"):
            ones = {role: torch.ones_like(t) for role, t in make_operands(case, torch.device("cpu")).items()}
            assert calls.pytorch(case, ones)()[0].max() <= case.terms + layer.bias, case
