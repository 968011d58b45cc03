"""crg agreement"""

from typing import Annotated

import typer

from crg_kernels.cli.data import Data, Images
from crg_kernels.cli.jobs import FeatureFolder, identity, progress_bar
from crg_kernels.cli.options import with_options
from crg_kernels.cli.session import Session
from crg_kernels.cli.terminal import AsJson, print_json, show

FORMAT_VERSION = 1


@with_options(Data)
@with_options(Session)
def agreement(
    session: Session,
    data: Data,
    images: Images,
    limit: Annotated[
        int, typer.Option(min=1, help="The number of POPE questions, each on another image.")
    ] = 50,
    features: FeatureFolder = None,
    as_json: AsJson = False,
) -> None:
    """Compare the first-order effects with the exact ones, as in the paper's Tables 10 and 11."""
    benchmark = data.benchmark("pope")
    from crg_kernels.evaluation import estimator
    from crg_kernels.evaluation.study import Study, sample

    requests = Study(benchmark, sample(benchmark, data.seed, limit=limit), images).requests
    with progress_bar("Intervening", len({request.images for request in requests})) as advance:
        rows = estimator.agreement(session.chat, session.config, requests, data.seed, features, advance)
    if as_json:
        print_json({"format_version": FORMAT_VERSION, "settings": identity(session), "rows": rows})
    else:
        show([estimator.table(rows)])
