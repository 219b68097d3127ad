"""Merged embedding bags and DLRM's interaction, against stock."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import DTYPES, assert_close, assert_same
from strategies import LAYOUTS, size, tensor
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from intel_ext.nn import MergedEmbeddingBag, modules
from intel_ext.nn.functional import interaction

ops = torch.ops.intel_ext


@st.composite
def lookups(draw, dtype=torch.float32):
    """Bags, and their indices and offsets."""
    torch.manual_seed(0)
    shared = {name: draw(st.booleans()) for name in ("sparse", "include_last_offset")}
    bags, indices, offsets = [], [], []
    for _ in range(draw(size((1, 4)))):
        rows, width = draw(size((1, 50))), draw(size((1, 20), (21, 160)))
        mode = draw(st.sampled_from(["sum", "mean"]))
        bags.append(nn.EmbeddingBag(rows, width, mode=mode, dtype=dtype, **shared))
        lengths = torch.randint(draw(size((1, 6))) + 1, (draw(size((1, 9), (100, 300))),))
        kind = draw(st.sampled_from([torch.int32, torch.int64]))
        ends = torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).to(kind)
        square = draw(st.integers(0, 3)) == 0
        indices.append(torch.randint(rows, (5, 3) if square else (int(ends[-1]),), dtype=kind))
        offsets.append(None if square else ends if shared["include_last_offset"] else ends[:-1])
    return bags, indices, offsets


def separately(bags, indices, offsets):
    return [bag(*pair) for bag, *pair in zip(bags, indices, offsets, strict=True)]


def backward(pooled):
    sum((p * torch.linspace(-1, 2, p.shape[1]).bfloat16()).sum() for p in pooled).backward()


@settings(max_examples=50)
@given(call=st.sampled_from(DTYPES).flatmap(lookups), count=st.sampled_from([1, 2, 5]))
def test_values_and_gradients(target, threads, call, count):
    threads(count)
    bags, *lookup = call
    exact = [copy.deepcopy(bag).double() for bag in bags]
    results = MergedEmbeddingBag(bags)(*lookup), separately(exact, *lookup)
    for pair in zip(*results, strict=True):
        assert_close(*pair)
    for pooled in results:
        backward(pooled)
    for bag, wide in zip(bags, exact, strict=True):
        assert bag.weight.grad.layout == wide.weight.grad.layout
        # A sparse gradient's rows are each rounded, as stock's are.
        if not bag.sparse or bag.weight.dtype == torch.float32:
            assert_close(bag.weight.grad.to_dense(), wide.weight.grad.to_dense())


@settings(max_examples=30)
@given(call=st.sampled_from([torch.float32, torch.float64]).flatmap(lookups), tied=st.booleans())
def test_the_fused_step_is_sgds(threads, call, tied):
    threads(5)
    bags, indices, offsets = (part + part[:1] * tied for part in call)
    bags[0].weight.requires_grad_(len(call[0]) < 3)
    stock = nn.ModuleList(copy.deepcopy(bags))
    merged, optimizer = MergedEmbeddingBag(bags, lr=0.1), torch.optim.SGD(stock.parameters(), 0.1)
    for _ in range(2):
        backward(merged(indices, offsets))
        optimizer.zero_grad()
        backward(separately(stock, indices, offsets))
        optimizer.step()
    assert_same(dict(merged.state_dict()), dict(stock.state_dict()))
    assert all(bag.weight.grad is None for bag in bags)


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([0, 5], [0], "index 5, at position 1, is out of range for table 1, which has 5 rows"),
        ([-1], [0], "index -1"),
        ([0, 1], [1], "offsets of table 1 must start at 0"),
        ([0, 1], [0, 3], "offset 1 is 3"),
        ([0, 1], [0, 2, 1], "offset 2 is 1"),
        ([0.5], [0], "indices of table 1 to be a vector of int32 or int64"),
    ],
)
def test_bad_indices_are_named(indices, offsets, message):
    merged = MergedEmbeddingBag([nn.EmbeddingBag(5, 2), nn.EmbeddingBag(5, 2)])
    good = torch.tensor([0])
    with pytest.raises((IndexError, RuntimeError), match=message):
        merged([good, torch.tensor(indices)], [good, torch.tensor(offsets)])


@pytest.mark.parametrize("setting", [{"mode": "max"}, {"padding_idx": 0}, {"max_norm": 1.0}])
def test_bags_that_cannot_be_merged_are_refused(setting):
    with pytest.raises(ValueError, match="table 0 must sum or average"):
        MergedEmbeddingBag([nn.EmbeddingBag(5, 2, **setting)])


def stock_interaction(*features):
    stacked = torch.stack(features, 1)
    rows, columns = torch.tril_indices(len(features), len(features), -1)
    return torch.cat([features[0], (stacked @ stacked.mT)[:, rows, columns]], 1)


@settings(max_examples=40)
@given(data=st.data(), count=size((1, 4), (5, 40)), dtype=st.sampled_from(DTYPES))
def test_interaction(target, data, count, dtype):
    torch.manual_seed(0)
    shape = data.draw(size((1, 40))), data.draw(size((1, 20), (21, 140)))
    layout = data.draw(st.sampled_from(LAYOUTS))
    features = [tensor(shape, layout, dtype).requires_grad_() for _ in range(count)]
    exact = [feature.detach().double().requires_grad_() for feature in features]
    results = interaction(*features), stock_interaction(*exact)
    assert_close(*results)
    if dtype == torch.float32:
        for result in results:
            backward([result])
        assert_close(*(torch.stack([t.grad for t in side]) for side in (features, exact)))


def test_opcheck_and_autocast():
    weights = [torch.randn(5, 3, requires_grad=True) for _ in range(2)]
    lookup = [torch.tensor([1, 4, 4])] * 2, [torch.tensor([0, 1])] * 2, [1, 0]
    torch.library.opcheck(ops.merged_embedding_bag.default, (weights, *lookup))
    torch.library.opcheck(ops.interaction.default, (weights,))
    step = [w.detach() for w in weights], list(torch.randn(2, 2, 3)), *lookup, False, 0.1
    torch.library.opcheck(ops.merged_embedding_bag_sgd_.default, step)
    with torch.autocast("cpu"):
        assert interaction(*weights).dtype == torch.bfloat16


def test_ipexs_name_for_the_fused_step_takes_steps():
    bag = nn.EmbeddingBag.from_pretrained(torch.zeros(2, 1), freeze=False)
    merged = modules.MergedEmbeddingBagWithSGD.from_embeddingbag_list([bag])
    merged([torch.tensor([[1]])])[0].sum().backward()
    assert_same(bag.weight.detach(), torch.tensor([[0], [-0.01]]))


def test_a_low_precision_table_keeps_many_small_steps():
    bag = nn.EmbeddingBag.from_pretrained(torch.ones(2, 1).bfloat16(), freeze=False)
    merged = MergedEmbeddingBag([bag, bag], lr=1e-3)[:1]
    merged([torch.zeros(200, 1, dtype=torch.int64)])[0].sum().backward()
    assert_close(bag.weight, torch.tensor([[0.8], [1]]))


def test_pruned_tables_are_called_and_refuse_the_fused_step():
    bag, indices = nn.EmbeddingBag(4, 3), torch.tensor([[1, 2]])
    prune.l1_unstructured(bag, "weight", 0.3)
    nn.init.normal_(bag.weight_orig)
    assert_same(MergedEmbeddingBag([bag])([indices])[0], bag(indices))
    with pytest.raises(ValueError, match="hooks or a computed weight"):
        MergedEmbeddingBag([bag], lr=0.1)([indices])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_it_can_be_traced():
    merged, first, second = (
        MergedEmbeddingBag([nn.EmbeddingBag(9, 3)]),
        *torch.randint(9, (2, 4, 2)),
    )
    traced = torch.jit.trace(merged, ([first],), strict=False, check_trace=False)
    assert_same(list(traced([second])), merged([second]))


def test_a_bags_own_forward_runs_and_refuses_the_fused_step():
    class Shifted(nn.EmbeddingBag):
        def forward(self, *lookup):
            return super().forward(*lookup) + 1

    bag = Shifted(4, 3)
    assert_same(MergedEmbeddingBag([bag])([ROWS])[0], bag(ROWS))
    with pytest.raises(ValueError, match="its own forward"):
        MergedEmbeddingBag([bag], lr=0.1)([ROWS])


ROWS = torch.tensor([[1, 2], [2, 3]])


class Recommender(nn.Module):
    def __init__(self, lr):
        super().__init__()
        torch.manual_seed(0)
        self.tables, self.head = MergedEmbeddingBag([nn.EmbeddingBag(4, 3)], lr), nn.Linear(3, 3)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.weight = self.tables[0].weight

    def forward(self, x=1):
        return (x * self.head(self.tables([ROWS])[0])).tanh().sum()


def checkpointed(reentrant):
    def run(model):
        x = torch.ones((), requires_grad=True)
        for _ in range(2):
            x = checkpoint(model, x, use_reentrant=reentrant)
        x.backward()

    return run


def with_a_gradient_penalty(model):
    loss = model()
    (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
    (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda model: model(model()).backward(),
        checkpointed(reentrant=True),
        checkpointed(reentrant=False),
        with_a_gradient_penalty,
        lambda model: [loss.backward() for loss in (model(1), model(2))],
        lambda model: torch.autograd.grad(model(), list(model.parameters())),
        lambda model: model().backward(inputs=[model.head.weight]),
        lambda model: model().backward(inputs=[model.weight]),
        lambda model: torch.amp.GradScaler("cpu", enabled=False).scale(model()).backward(),
    ],
)
def test_the_fused_step_is_taken_where_an_optimizers_would_be(differentiate):
    models = Recommender(0.1), Recommender(None)
    for model in models:
        for set_to_none in (False, True, True):
            differentiate(model)
            model.optimizer.step()
            model.zero_grad(set_to_none)
    assert_same(*(dict(model.state_dict()) for model in models))


def test_a_pass_that_fails_takes_no_step():
    model, x = Recommender(0.1), torch.ones((), requires_grad=True).clone()
    before = model.weight.detach().clone()
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).backward()
    assert torch.equal(model.weight, before)


def scaled(model):
    torch.amp.GradScaler("cpu").scale(model()).backward()


def masked(model):
    model.weight.register_hook(torch.tril)
    model().backward()


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (scaled, "GradScaler"),
        (lambda m: scaled(lambda: checkpoint(m, m.head.bias[0], use_reentrant=True)), "GradScaler"),
        (masked, "hooks"),
        (lambda model: (model() + model.weight.square().sum()).backward(), "used elsewhere"),
    ],
)
def test_a_step_that_would_be_wrong_is_refused_before_it_is_taken(train, cause):
    model = Recommender(0.1)
    before = model.weight.detach().clone()
    with pytest.raises(RuntimeError, match=cause):
        train(model)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model().backward(),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    ],
)
def test_accumulating_and_clipping_are_refused(edit):
    model = Recommender(0.1)
    model().backward()
    edit(model)
    with pytest.raises(RuntimeError, match="accumulated, clipped"):
        model.optimizer.step()


def test_lbfgs_is_refused():
    model = Recommender(0.1)

    def closure():
        model.zero_grad()
        (loss := model()).backward()
        return loss.detach()

    with pytest.raises(RuntimeError, match="LBFGS"):
        torch.optim.LBFGS(model.head.parameters(), max_iter=2).step(closure)


def test_ddp_may_wrap_all_but_tables_that_step(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(Recommender(0.1))(1)
        models = Recommender(0.1), Recommender(None)
        for model in models:
            model.head = nn.parallel.DistributedDataParallel(model.head)
            model().backward()
            model.optimizer.step()
        assert_same(*(dict(model.state_dict()) for model in models))
    finally:
        dist.destroy_process_group()


def test_a_slice_of_tables_in_eval_mode_takes_no_step():
    model = Recommender(0.1).eval()
    before = model.weight.detach().clone()
    model.tables[:1]([ROWS])[0].sum().backward()
    assert torch.equal(model.weight, before)
