"""Tell a verdict from a mention by where the word stands.

The word counts only in the few places that this file lists, so a phrasing or a language that it does not know is a
miss rather than a wrong stop. Each occurrence is judged on a bounded context, so time is linear in the text.
"""

import re

#: These stand in a text for the keyword and for its opposites, so that the patterns below serve any keyword.
WORD, OPPOSITE = "\ue000", "\ue001"
_CONTEXT = 200

#: What introduces a conclusion about the whole work.
VERDICT_LABEL = (
    r"(?:(?:my|our|the|final|overall|review|updated|mein|mi|mon|ma|meu) )*"
    r"(?:verdict|decision|conclusion|recommendation|assessment|judge?ment|vote|overall"
    r"|(?:final|overall) (?:answer|reply|output|result|status|grade)"
    r"|urteil|fazit|entscheidung|veredi[ct]+o|verdetto|d[eé]cisi[oó]ne?|decisão|conclusi[oó]ne?|вердикт|решение|итог"
    r"|(?:我的|最终|最終|总体|综合|総合|审核|评审|审查)*(?:结论|結論|决定|判定|評価)"
    r"|(?:最终|整体|审核|评审|审查|审批)(?:结果|意见|状态)|(?:최종 )?(?:결론|판정))(?: finale?)?"
)
#: These may also be about one part among several.
_STATUS_LABEL = (
    r"(?:(?:my|the|task|review) )*(?:status|result|outcome|answer|review|grade|action"
    r"|(?:gesamt)?ergebnis|statut|résultat|estado|resultado|статус|状态|结果|結果|(?:검토 )?결과)(?: final)?"
)
_ADVERBS = r"(?:(?:hereby|fully|gladly|happily|now|therefore|officially) )*"
_I_SAY = rf"(?:i|we|i'm going to|i will now) {_ADVERBS}(?:say|vote)"
_LABEL = re.compile(
    rf"\W*(?:here(?: is|'s) )?(?:(?P<verdict>{VERDICT_LABEL}|{_I_SAY})|{_STATUS_LABEL})(?: (?:in|as) json.*)?\W*"
)
_ANY_STATUS = re.compile(rf"^\W*{_STATUS_LABEL}\W*[:：]", re.MULTILINE)

_THE_WORK = (
    r"(?:it|this|that|everything(?: on the list| you asked for)?"
    r"|(?:this|the|your|all|all the)(?: final| revised| updated| new| whole| entire)? "
    r"(?:tasks?|work|job|pr|pull request|changes?|patch|code|draft|version|design|proposal|submission|one"
    r"|report|document|article|essay|poem|solution|implementation))"
)
#: All that may stand before the word in its clause: the speaker who gives it, or the whole work.
_GIVER = re.compile(
    rf"\W*(?:overall|(?:i|we)(?: can| do)? {_ADVERBS}(?:confirm )?|(?:i'm going to|i'll) go ahead and"
    rf"|consider {_THE_WORK}|(?:i'm |i am |we're )?(?:happy|glad|pleased) to(?: say)?"
    rf"|{_I_SAY}|(?:i'm )?marking {_THE_WORK}(?: as)?|{VERDICT_LABEL}(?: is(?: to)?|[是为は은])|.* is hereby"
    rf"|(?:overall )?{_THE_WORK}(?: is| are| has been| have been|'s)? {_ADVERBS}(?:an? |\w+ed and )?"
    r"|all|task|(?:i'm|i am|we're|we are)(?: all| now)?"
    r"|(?:本次|所有|全部|整个|整体|任务|工作|(?:代码)?(?:审核|评审|审查)|验收"
    r"|我|现在|给出|宣布|予以|同意|可以(?=\W*$)|[均都]|已经?|顺利|圆满)+)\W*"
)
#: All that may follow it in its clause.
_REMARK = re.compile(
    rf"(?:[了啦]| ?(?:と?します|しました|です|합니다|입니다))?\W*?(?: {_THE_WORK}| (?:this|your) \w+)?"
    r"(?: now| here| (?:now that|because) .*| as[ -](?:is|written)| from me"
    r"| for (?:merge|release|publication|production)| and ready (?:to|for) \w+"
    r"| with (?:\w+ ){0,2}(?:minor|small|tiny|optional|no(?: further)?) "
    r"(?:nits?|comments?|suggestions?|notes?|changes|reservations?))?\W*"
)
#: The end of a sentence that has lost its full stop: praise, a figure, a bracket, an address or an emoji.
_UNPUNCTUATED_END = re.compile(
    r"(?:\b(?:good|great|fine|job|to me|thanks|lgtm)|不错|很好"
    r"|(?:\d%?|\w[)\"”])\s|\w[/.]\w\S*\s|[\u2600-\u27bf\U0001f300-\U0001faff])\W*$"
)

# Where a text divides.
_SENTENCE_END = re.compile(r"(?<!\b(?:e\.g|i\.e|z\.b))\.(?![a-z\d])|[!?。！？…।۔؟】\n]")
_CLAUSE_BREAK = re.compile(r"[,;，；、—–(（]|\s-+\s|\b(?:so|therefore)\b|所以|因此")
_COLON = re.compile(r"[:：](?!//|\d)")
#: A line that ends so, or a heading, introduces the next one.
_INTRODUCTION = re.compile(
    r"(?:[:：]|\b(?:reply|respond|end) with|\b(?:say|not|cannot))[ \t]*\n\s*(?=[^\W\d]|[\"“]|\W*\Z)"
    r"|^(#+ .*)\n\s*(?=\W*\Z)",
    re.MULTILINE,
)
_TABLE_ROW = re.compile(r"^\|([^|\n]+)\|(?= *\Z)", re.MULTILINE)
_ITEM = re.compile(
    r"\s*(?:[-+•>|☐□] ?(?! ?\[x\])|\d+[.)、](?!\d)|\[ \]"
    r"|(?:step|phase|task|part) \d|第.{1,2}[步项]|步骤|.*\.{4})"
)
_ENTRY = re.compile(rf"\W*(?:[{WORD}{OPPOSITE}]\W*(?:[:：—–]| - )|[^.!。\n]{{1,40}}(?:[—–]| - ))")
#: In the middle of a text, a word is shown and not said after these: an unfinished sentence, a pointer, an indent.
_SHOWS_WHAT_FOLLOWS = re.compile(r"(?:\b(?:\w+,? ){4}[a-z]+|\bthe following\b.{0,30})\n\s*$|\n {4,}$")
_OPEN_QUOTE = re.compile(r'\{[^}]*$|[“「«][^”」»]*$|^[^"]*\w[^"]*"[^"]*$')

# What takes a verdict away from a word that stands in one of those places.
_CONDITION = re.compile(
    r"^\W*(?:(?:but|and|only|nur|solo|только) )*(?:if|when|once|unless|until|before|provided|assuming|pending"
    r"|as soon as|after(?! (?:\w+ ){0,2}(?:review|read|check|consider|weigh))|subject to|conditional\w*"
    r"|on (?:the )?condition|otherwise|wenn|falls|sobald|nach\w*|si|se|[cq]uando|quand|lorsqu\w*|une fois|dès"
    r"|una (?:vez|volta)|assim que|après|después|als|zodra|jeśli|если|когда|после|как только)\b"
    r"|如果|若|一旦|只要|前提是|[后後时時]\W*$|(?:たら|れば|なら|場合は?|면)\W*$"
    r"|\b(?:not|cannot|never|\w+n't)\W*$"
)
_RESERVATION = re.compile(
    r"^\W*(?:(?:but|however|except|aber|mais|pero|mas|ma|но)\b(?!.*\b(?:consider|nits?|minor|optional)\b)|但|不过"
    r"|(?:or|no|not|none|false)\W*$|or\b|not yet)|\b(?:means|(?:key)?word|signals?|indicates)\b|表示|意味"
)
_ONLY_IF = re.compile(r"\W*(?:but )?only (?:if|when|once|after)\b")
_NEGATION = re.compile(
    r"(?:\b(?:not|cannot|no longer|\w+n't|nicht|kein|pas|não|не)\b(?: \w+){0,2}|[不未没無无]\w?)\W*$"
)
_SECOND_THOUGHTS = re.compile(
    r"(?:^|[.!。！\n])\W*(?:(?:ah|oh|no|non|nein|but|hmm)\W+)*"
    r"(?:wait|actually|on second thought|correction|edit|sorry|oops|scratch that"
    r"|warte|(?:un )?momento?|halt|attend(?:s|ez)|espera|perd[oó]n|стоп|подожди(?:те)?)\b"
    r"|等等[，,！]|不对[，,！]|更正|待って"
)
_WORK_GOES_ON = re.compile(
    r"\b(?:next(?! time)|moving on|step \d|in progress|(?<!none )(?<!nothing )remain(?:s|ing)(?!(?: work)?: none)"
    r"|still (?:need|to|have)|now (?:i|for|on|\w+ing))\b|接下来|下一步|下面|现在开始|进行中|第.{1,2}步"
)


class Place:
    """The surroundings of the word at one place of a text, which is in lower case and without markup."""

    def __init__(self, text: str, at: int) -> None:
        self._text, self._word = text, text[at]
        self._before = _TABLE_ROW.sub(r"- \1:", _INTRODUCTION.sub(r"\1: ", text[max(0, at - _CONTEXT) : at]))
        self._after = text[at + 1 : at + _CONTEXT]
        #: What comes before it in its line, in its sentence and in its clause, and what comes after.
        self._line = self._before.rpartition("\n")[2]
        *self._earlier_sentences, self._lead = _SENTENCE_END.split(self._line)
        *self._earlier_clauses, clause = _CLAUSE_BREAK.split(self._lead)
        *self._labels, self._giver = _COLON.split(clause)
        self._rest = _SENTENCE_END.split(self._after, maxsplit=1)[0]
        self._remark, *self._later_clauses = _CLAUSE_BREAK.split(_COLON.sub(",", self._rest))

    def is_verdict(self) -> bool:
        if not _REMARK.fullmatch(self._remark) or self._is_hedged():
            return False
        if not (_is_blank(self._giver) or _GIVER.fullmatch(self._giver)):
            return self._follows_an_unpunctuated_end()
        if self._labels:
            return self._is_labelled()
        if self._is_item():
            return self._ends_the_reply_after_a_list()
        if not _is_blank(self._giver):
            return not _COLON.match(self._rest)  # which makes it a heading
        return self._is_last_clause() if not _is_blank(self._lead) else self._begins_its_sentence()

    def is_denied(self) -> bool:
        """Say whether the word is negated, as in "I cannot APPROVE this"."""
        return bool(_NEGATION.search(self._lead) and _REMARK.fullmatch(self._remark))

    def is_taken_back(self) -> bool:
        return bool(_SECOND_THOUGHTS.search(self._after))

    def is_before_more_work(self) -> bool:
        return bool(_WORK_GOES_ON.search(self._after))

    def _is_hedged(self) -> bool:
        """Say whether the word is asked, quoted, described, given on a condition, or one of several choices."""
        end = self._after[len(self._rest) :]
        return bool(
            end.startswith(("?", "？", "؟"))
            or (_OPEN_QUOTE.search(self._line.rstrip('"“「« ')) and re.search('["”」»}]', self._after))
            or any(map(_CONDITION.search, self._earlier_clauses + self._later_clauses))
            or any(map(_RESERVATION.search, self._later_clauses))
            or _ONLY_IF.match(end)
            or OPPOSITE in self._lead
            or (self._word == WORD and OPPOSITE in self._rest)
        )

    def _follows_an_unpunctuated_end(self) -> bool:
        is_last = _is_blank(self._after) and "." not in self._after
        return is_last and bool(_UNPUNCTUATED_END.search(self._giver)) and not self._is_item()

    def _is_labelled(self) -> bool:
        if len(self._labels) > 1 or not (label := _LABEL.fullmatch(self._labels[0])):
            return False
        is_one_of_several = self._is_item() or len(_ANY_STATUS.findall(self._text[-20 * _CONTEXT :])) > 1
        return bool(label["verdict"]) or not is_one_of_several

    def _is_item(self) -> bool:
        """Say whether its line is one of a list: by a marker, or because it and the one above are `name - value`."""
        above = self._before.removesuffix(self._line).removesuffix("\n").rpartition("\n")[2]
        return bool(_ITEM.match(self._line) or (_ENTRY.match(self._line) and _ENTRY.match(above)))

    def _ends_the_reply_after_a_list(self) -> bool:
        """Say whether the word is the whole reply, or follows the last item's own sentence and no other's."""
        is_alone = not self._before.strip("-+•>| \n")
        numbers = self._line.lstrip()[:1].isdigit()  # the stop after an item's number ends no sentence
        follows_a_sentence = len(self._earlier_sentences) > numbers and _is_blank(self._lead)
        is_the_only_one = WORD not in self._before and OPPOSITE not in self._before
        return _is_blank(self._after) and (is_alone or (follows_a_sentence and is_the_only_one))

    def _is_last_clause(self) -> bool:
        """Say whether its clause is in the last line. A dash may also join an entry, so then nothing may follow."""
        follows_a_dash = self._lead.rstrip().endswith(("-", "—", "–"))
        is_last = _is_blank(self._after if follows_a_dash else self._after.partition("\n")[2])
        return is_last and not (self._later_clauses or _COLON.search(self._lead))

    def _begins_its_sentence(self) -> bool:
        """Say whether any words after it are its reason, and not those of a heading or a definition."""
        if not self._later_clauses:
            return _is_blank(self._after) or not _SHOWS_WHAT_FOLLOWS.search(self._before)
        other_lines = [*self._before.splitlines(), *self._after.splitlines()[1:]]
        if any(re.match(rf"\W*(?:[{WORD}{OPPOSITE}]|todo)", line) for line in other_lines):
            return False
        return not _COLON.match(self._rest.lstrip()) or (_is_blank(self._before) and not _is_blank(self._rest))


def _is_blank(text: str) -> bool:
    return not re.search(rf"[^\W了啦]|[{WORD}{OPPOSITE}]", text.replace("[x]", ""))
