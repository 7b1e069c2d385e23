"""What a metric's name says of its direction, when ``better`` is left out.

A bad outcome that is taken for a good one would have the worse model promoted.
"""

import re

from inferroute._runtime._process import log
from inferroute.errors import ConfigError

_BAD = """
    err error loss logloss mae mape smape mse rmse rmsle msle crps brier ece wer cer fpr fnr fdr fp
    fn perplexity residual deviation distance drift cost price spend token latency delay wait
    timeout stall retry retries complaint failure fail failed fault false wrong incorrect invalid
    mistake miss missed mismatch misclassified misclassification bad defect bug crash hallucination
    hallucinated toxic toxicity unsafe harm harmful bias violation leak refusal refused rejection
    rejected escalation escalated dislike downvote down unhelpful chargeback refund churn bounce
    abandonment abandoned cancellation unsubscribe regret penalty
"""
_GOOD = """
    accuracy accurate acc precision recall sensitivity specificity f1 auc ndcg mrr iou bleu rouge
    similarity score quality correct correctness right good valid match hit pass passed success
    successful win solved resolved accepted acceptance helpful helpfulness relevant relevance
    faithfulness grounded satisfaction rating reward like upvote up click ctr conversion purchase
    revenue profit retention engagement
"""


def check_higher_is_meant(name: str) -> None:
    """Refuse a name that reads as a cost, and warn of one that says nothing either way."""
    if _has_word(name, _BAD):
        raise ConfigError(
            f"metric {name!r} reads as a cost, but by default higher is better; give "
            "better='lower', or better='higher' if you mean that"
        )
    if not _has_word(name, _GOOD) or _has_word(name, "no non not"):
        log.warning(
            "metric %r counts higher values as better; give better='lower' if they are worse, or "
            "better='higher' to confirm",
            name,
        )


def _has_word(name: str, words: str) -> bool:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(re.search(rf"(?<![a-z])({'|'.join(words.split())})(e?s)?(?![a-z])", spaced))
