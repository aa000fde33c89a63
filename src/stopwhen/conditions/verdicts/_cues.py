"""Tell a verdict from a mention. Each occurrence is judged on a bounded context, so time is linear in the text."""

import re
from typing import NamedTuple

CONTEXT = 200

NEGATION = (
    r"(?:\b(?:(?:do|will|can) ?not|not|no longer|unable to|(?:ca|do|wo|is)n['’]t)(?:[ *_]{1,5}(?:yet|be))?"
    r"|(?:[暂尚还仍]|不予|不能|未能|无法|没有|[不未没]){1,2}(?<![暂尚还仍])(?:给出|给予)?)[ *_`]{0,5}"
)
APPROVAL = r"\b(?:approved?|accept(?:ed)?|pass(?:ed)?|lgtm)\b|通过|批准|合格|同意"
REJECTION = (
    r"\b(?:reject(?:ed|ing)?|den(?:y|ied)|declined?|disapproved?|fail(?:ed)?|blocked|incomplete|no-go"
    r"|(?:please )?(?:revise|rework|resubmit)|request(?:ing)?[ _]changes|major[ _]revisions?"
    r"|(?:changes|revisions?|rework)[ _](?:are |is )?(?:requested|required|needed)"
    r"|(?:needs?|requires?)[ _](?:(?:more|some|major|further|significant) )?"
    r"(?:changes|(?:re)?work|revisions?|fixes|improvement))\b"
    rf"|驳回|拒绝|打回|退回|否决|(?:需要?|请)(?:修改|返工|重写|重做)"
    rf"|{NEGATION}(?:{APPROVAL}|\b(?:ready(?: to merge| for \w+)?|merged?)\b)"
)

_SENTENCE_BREAK = re.compile(r"""\.(?!\d)|[!?;。！？；…\n]|["'],\s*(?=["']\w+["']:)""")
_CLAUSE_BREAK = re.compile(r"[,:，：、—–|(（]|\s-+\s|\b(?:so|therefore|thus|hence)\b|所以|因此")
#: From the word to the end of its clause there may be only markup, emoji and a Chinese particle.
_CLAUSE_END = re.compile(
    r"[了啦]?(?:</?\w+>|:\w+:|[^\w\n/.,:;!?。，：；！？、—–|(（-]|_)*(?:$|[\n.,:;!?。，：；！？、—–|(（-])"
)
_REMARK = re.compile(
    r"[^\w,:(—–]+(?:with (?:[\w-]+ ){0,3}?(?:minor|small|optional|no|nit(?:pick)?|comment|suggestion|note|remark|thank"
    r"|pleasure|confidence|warning|reservation)s?\b|(?:modulo|(?:apart|aside) from|except for) .*\b(?:nit|typo|minor)"
    r"|but (?:consider|(?:\w+ ){0,3}(?:nits?|minor|optional))\b|and merge\W*$"
    r"|(?:despite|because|since|as[ -](?:is|written|submitted|it stands))\b"
    r"|(?:overall|now|here|anyway|from (?:me|my side|my end)|to me|(?:on|for) this(?: \w+)?"
    r"|for (?:me|merge|merging|release|production|publication|deployment))\s*(?:$|[^\w\s]|with\b)"
    r"|and (?:ready|good) (?:to|for) \w+\W*$)"
)
_REJECTION_GOES_ON = re.compile(
    r"[\s*_`]+(?:until|before|due to|yet|for now|at this|in its|and resubmit)\b|后(?:再|重新)|该|此|本次"
)

_WORK = (
    r"(?:this|(?:this|the|your)(?: \w+)? (?:pr|mr|request|changes?|patch|code|draft|version|design|plan|work|submission"
    r"|proposal|task|one))"
)
_ADVERB = r"(?:hereby|fully|gladly|happily|do|now|still|just|therefore|officially|definitely|confidently|safely|also)"
_FIRST_PERSON = re.compile(r"\b(?:i|we)(?: hereby| fully| gladly| happily| do| now)?\W*$")
_OBJECT = re.compile(rf"[\s*_`]*(?:it|{_WORK}|(?:this|your) [a-z]+)(?: now)?\s*(?:$|[^\w\s]|(?:with|as)\b)")
#: A whole clause that hands the word over. In the group `verb`, the word is its verb and may take an object.
_GIVES = re.compile(
    r"\W*(?:(?:but|overall|ok|okay|now) )?(?:"
    rf"(?:(?:i|we)(?: am| are|'m|'re)? )?(?P<verb>(?:{_ADVERB} )?(?:(?:happy|glad|pleased) to|going to(?= ))"
    r"|(?:i|we)(?: can now| can| have to| must|(?: will|'ll) (?:now|go ahead and)|(?: have|'ve) decided to)"
    r"|my (?:vote|recommendation) is to)"
    rf"|(?:(?:i|we)(?: am| are|'m|'re| will(?! say)|'ll|'d(?= say)| would(?= say)| can| have to| must|'ve| have)?"
    rf"(?: (?:{_ADVERB}|going to|gonna|happy to|go ahead and))* (?:say(?:ing)?|vot(?:e|ing)|recommend|go(?:ing)? with"
    rf"|(?:giv(?:e|ing)|issu(?:e|ing))(?: (?:it|you|{_WORK}))?(?: an?| my)?"
    rf"|(?:mark(?:ed)?|call|declare) (?:it|{_WORK})(?: as)?)"
    rf"|(?:(?:i|we)(?: am| are|'m|'re) )?(?:(?:marking|calling|giving)(?: it| {_WORK})?(?: as| an?)?|voting|going with)"
    rf"|consider (?:it|{_WORK})|(?:it|{_WORK}) (?:gets|earns) (?:an?|my))"
    r"|(?:i|we)(?P<promise> will|'ll)?(?: now)? (?:say|reply|respond|answer|conclude)(?: with)?"
    r"|(?:我们?)?(?:现在|最终|在此|决定|正式)*(?:给出|给予|予以|判定为?|标记为)|我们?(?:现在|最终|在此)?(?:的?回复是?|要说)"
    r"|(?:我认为|我觉得|现在)?(?P<can>可以)(?:给出)?"
    r")\W*"
)
_BECAUSE = re.compile(r"\b(?:now|since|because|as|so|therefore)\b")
_LATER = re.compile(
    r"\b(?:then|later|next|tomorrow|afterwards?|otherwise|with that|at the end|eventually|finally|normally|usually"
    r"|after(?! (?:\w+ )?(?:re-?)?(?:review|read|check|consider|latest)))\b|^\W*(?:fix|address|add|change)\b"
    r"|(?:改|修复|补|解决|完成|处理)\w*后(?!的)|[然稍]后|补上|补充|一下|否则|届时"
)
_TAKES_IT_BACK = re.compile(r"\b(?:but|later|next|tomorrow|at the end|after(?! \w+ing)|nothing|none)\b|但")

#: Wording that looks like a cue and is none.
_IDIOM = re.compile(
    r"不错|不少|不得不|没有?(?:发现)?(?:任何|什么)?(?:问题|毛病|异议)"
    r"|\bno (?:problems?|issues)(?= +\W*$)|let me know if"
)
_NOT_NOW = re.compile(
    r"\b(?:not|no|never|cannot|cant|dont|wont|nor|neither|unable|without|hardly|almost|nearly|partly|partially|half|yet"
    r"|or|will|would|could|should|might|may|maybe|must|shall|please|awaiting|pending|needs?|can (?:you|we|i)|you can)\b"
    r"|n't\b|'(?:ll|d)\b|\b(?:withh[eo]ld\w*|hold(?:ing)? (?:off|back)|conditional(?:ly)?)\b"
    r"|即可|方可|(?:再|才|即|就能|就可以?)(?:给出|给予|予以|给|算)?\W*$|就给出?\W*$|有条件"
    r"|未|难以|部分|没|沒|不|无法|無法|是否|能否|(?<![已经])将|將|明天|稍后|我会|需要|必须|正在|预计|尽快|(?<![申邀])请|(?:[会要待才快能]|可以|准备|计划)\W*$"
)
_ASKS_FOR_THE_WORD = re.compile(
    r"(?:\b(?:says?|said|saying|reply|respond|write|type|output|print|return|send|with|word|keyword|for|than|of|from"
    r"|(?<!happy )(?<!glad )(?<!pleased )to)"
    r"(?:\s+(?:the|a|an|your|only|just|exactly|back|following|me|us))*|回复|回答|输出|说)[\s:：\"'`*_“‘「『\[<]*$"
    r"|(?<!final )(?<!my )\banswer\s+[\s\"'`*“‘]*$"
    r"|(?:\[ \]|[☐□⬜])\W*$|\b(?:options|choices|example|e\.g)\W*$|[=]\s*[\"']?$"
)
_LABELS_THE_VERDICT = re.compile(
    r"(?:\b(?:my|final) (?:reply|output|word)[\s*]*[:：]|\b(?:decision|verdict) is to|\bi have to say:)\W*$"
)
_DENIED_BY_LABEL = re.compile(r"(?:\b(?:not|cannot|never)|n['’]t)(?:,[^,]*,)?[\s:,*_—–-]*$")
_EARLIER = re.compile(
    r"\b(?:previously|originally|initially|(?<!than )(?<!since )last (?:time|round)"
    r"|(?:previous|earlier|prior|last) (?:verdict|decision|status))\b"
    r"(?!.*(?:\b(?:now|but|is|are|have|has|fixed|resolved|addressed)\b|[,—–] ?\W*(?:i\W*)?$))"
    r"|(?:上一?[轮次版]|此前|之前)的?(?:结论|结果|评审|审核|是|为|已|曾)*\W*$"
)
_CONDITION = re.compile(
    r"\b(?:if|when|once|unless|until|whether|as soon as|provided|assuming|before (?:i|we)|after you|and then)\b"
    r"|如果|若|一旦|只要|后，?就?可以?\W*$"
    r"|^\W*(?:just )?(?:(?:fix|address|add|remove|change|update|make|do|get|clean|tighten)\b(?! sure)|one more\b)"
    r"[^:]*\band (?:i|we)\b|\b(?:to (?:get|earn|have)(?: \w+){1,2}|hope\b.*)\W*$"
)
_CONDITION_FOLLOWS = re.compile(
    r"\W*(?:(?:but )?(?:only )?(?:if|when|once|unless|until|after|provided|assuming|pending|as soon as|subject to)\b"
    r"|or\b|not yet|(?:no|none|false)\s*(?:,|\W*$)|如果|前提|但.{0,4}(?:必须|先))"
    r"|.*\b(?:on|with) (?:the |one )?condition\b|\W*(?:with .*)?\b(?:but|with)\b.*\b(?:before merg|must be|first\W*$)"
)
_QUESTION = re.compile(r"[^.!;。！；\n]*[?？]")

_ITEM = re.compile(r"\s*(?:[-*+•] (?!\[x\])|\d+[.)、]|\|)|.*[:：]")
_CONCLUSION = re.compile(
    r"(?:^[\W\d]*(?:(?:my|our|the|review|final|overall|current|new|updated) )*"
    r"(?:verdict|decision|conclusion|recommendation|assessment|judge?ment|grade|vote)"
    r"|^[^\w|]*(?:status|result|outcome|review|answer)|\b(?:overall|final|in (?:summary|conclusion))\b[\w ]*"
    r"|\b(?:round|attempt|iteration) \d+"
    r"|结论|综上(?:所述)?|总体\w{0,2}|整体|最终\w{0,2}|(?:审核|评审|审查)(?:结果|意见)|本轮|第.轮)(?: is)?\W*$"
)
#: What may stand before a word that is about the work as a whole.
_WHOLE = re.compile(
    rf"\W*(?:\[x\]|(?:(?:but|overall) )?(?:(?:i|we|{_WORK})(?: is| are| am|'m|'re)?(?: {_ADVERB})?(?: an?)?)?"
    r"|(?:我|本次|整体|总体|审核|评审|任务|予以|仍然?|建议|故)+)\W*"
)
_ASIDE = re.compile(
    r"^\W*(?:nit|note|minor|optional|suggestion|备注|注)s?\W*[:：]|\b(?:0|no|none|nothing|zero)(?: \w+)? $"
)
_SHOWN = re.compile(
    r"\b(?:examples?|e\.g|for instance|samples?|schema|template|format|like|such as|expect\w*|prints?|printed|returns?"
    r"|returned|logs?|(?<!my )(?<!final )(?<!is the )output"
    r"|payload|previous|earlier|said|wrote|use|send|(?:reply|respond) (?:with|in))\b"
    r"|例如|比如|示例|格式|模板|输出|返回|日志"
)
_PRESENTS = re.compile(
    r"\b(?:verdict|decision|review|assessment|evaluation|conclusion|answer|my|final|good|done|complete)\b"
    r"|\bhere(?: is|'s) the (?:result|json|output)|^\W*result|结论|评审|审核|审查|意见|决定"
)
_OWN_FORMAT = re.compile(r"\bin (?:the )?(?:json|requested|required)(?: json)? format|\bas requested")


class Statement(NamedTuple):
    at: int
    #: For the keyword, or against it.
    gives: bool
    #: About the work as a whole.
    concludes: bool
    #: One of a list of results.
    item: bool = False


def statement(text: str, start: int, end: int, *, gives: bool) -> Statement | None:
    """What `text[start:end]`, the keyword or its opposite, states. None if it is only mentioned."""
    word = text[start:end]
    after = text[end : end + CONTEXT].lower()
    rest = _SENTENCE_BREAK.split(after, maxsplit=1)[0]
    before = _before(text, start)
    sentence = _IDIOM.sub(" ", _SENTENCE_BREAK.split(before)[-1])
    *earlier, clause = _CLAUSE_BREAK.split(sentence)
    given = _GIVES.fullmatch(earlier[-1] if re.search(r"[:：][ *`\"']*$", sentence) else clause)
    if given and given["can"] and (not re.fullmatch(APPROVAL, word.lower()) or rest.startswith((":", "："))):
        given = None  # 可以通过 approves, but 可以完成 promises
    if given and (
        _LATER.search(sentence)
        or _TAKES_IT_BACK.search(rest)
        or (given["promise"] and not _BECAUSE.search(sentence + rest))
    ):
        given = None
    whole = given or _WHOLE.fullmatch(clause) or _CONCLUSION.search(clause)

    hedged: object
    if _CLAUSE_END.match(after):
        hedged = _CONDITION_FOLLOWS.match(rest) or _QUESTION.match(_CLAUSE_BREAK.split(after, maxsplit=1)[0])
        if not gives and not word.isupper() and re.match(r"[*_]*[:：]", after):  # a heading: "Needs work: the title"
            return None
    elif not gives and _REJECTION_GOES_ON.match(after):
        hedged = _QUESTION.match(after)
    elif _FIRST_PERSON.search(clause) or (given and given["verb"] and _OBJECT.match(rest)):  # "I APPROVE this draft"
        hedged = _QUESTION.match(after) or (
            (_CONDITION.search(rest) or re.search(r"\b(?:after (?!\w+ing\b)|nothing|none)", rest))
            if gives
            else not re.match(rf"[\s*_`]*(?:it|{_WORK})\b", rest)
        )
    elif whole and _REMARK.match(rest):
        hedged = (
            _CONDITION.search(rest)
            or _CONDITION_FOLLOWS.match(rest)
            or _QUESTION.match(after)
            or re.match(r"\W*with [\w -]*\b(?:is|means|would|will|requires|required|needed)\b", rest)
        )
    else:
        return None
    if hedged or _CONDITION.search(sentence.rpartition(", so ")[2]) or _EARLIER.search(sentence):
        return None
    if not given and (_NOT_NOW.search(clause) or _asks(sentence) or _DENIED_BY_LABEL.search(sentence)):
        return None

    if not gives and _ASIDE.search(sentence):
        return None
    if _CONCLUSION.search(sentence):
        return Statement(start, gives, concludes=True)
    item = bool(_ITEM.match(sentence) or re.search(r"(?:^|\n)\s*\d+\.[^.\n]*$", before)) and not given
    if not gives and re.fullmatch(r"[A-Z]?[a-z]+|拒绝", word):  # an ordinary verb, which may say what the work does
        if not whole and re.search(r"\b(?:is|are|was|were|be|been|gets?|got)\b|被", clause):
            return None
        if earlier and not clause.strip() and not re.search(r"\b(?:so|therefore)\W*$|所以|因此", sentence):
            whole = None
    return Statement(start, gives, bool(whole) and not item, item)


def is_presented(text: str, at: int, *, fenced: bool) -> bool:
    """Whether the block that stood at `at` is the speaker's own reply, and no example, instruction or output."""
    before = text[max(0, at - CONTEXT) : at].lower().replace("’", "'").rstrip("*_ \t\n")
    lead = _SENTENCE_BREAK.split(before.replace("e.g.", "example").rstrip(".。"))[-1]
    lead = _IDIOM.sub(" ", _OWN_FORMAT.sub("", lead))
    following = text[at : at + CONTEXT].lstrip(". \n")
    if re.match(r"(?:is|if|when|once|or|means)\b|(?:That|This|The above) is .{0,20}\b(?:example|format)", following):
        return False
    if before.endswith((".", "。", "!", "！")):
        return not re.search(r"\b(?:example|format|schema|template|following|below)\b|示例|格式|模板", lead)
    clause = _CLAUSE_BREAK.split(lead.rstrip(":："))[-1]
    if _CONDITION.search(lead):
        return False
    if _GIVES.fullmatch(clause) and not _LATER.search(lead):
        return True
    if _SHOWN.search(lead) or _NOT_NOW.search(clause) or _asks(lead):
        return False
    return not (fenced and lead.endswith((":", "："))) or bool(_PRESENTS.search(lead))


def _before(text: str, at: int) -> str:
    # A line that ends in a colon introduces the next one.
    joined = re.sub(r"(?<=[:：])[*_\s]*\n\s*", " ", text[max(0, at - CONTEXT) : at].lower())
    return joined.replace("_", " ").replace("’", "'")


def _asks(sentence: str) -> bool:
    return bool(_ASKS_FOR_THE_WORD.search(sentence)) and not _LABELS_THE_VERDICT.search(sentence)
