"""Which languages a model knows. One sentence carries the same information in each, so a model that knows a language
is about as surprised by that translation as by the one that it finds easiest."""

from dataclasses import dataclass

from exporter.data.self_written.generation import Model
from runtime_cpu.text.vocabulary import Vocabulary

_MAX_SURPRISAL_RATIO = 1.75


@dataclass(frozen=True)
class Language:
    probe: str
    openings: str
    """Separated by bars. {} stands for a subject."""


_ENGLISH_PROBE = "Yesterday it rained all day, so we stayed at home and talked about what we want to do next year."
LANGUAGES = (
    Language(
        "Ayer llovió todo el día, así que nos quedamos en casa y hablamos de lo que queremos hacer el próximo año.",
        "{} es uno de los|Hoy vamos a hablar de|Según los últimos|¿Por qué es",
    ),
    Language(
        "Hier, il a plu toute la journée, alors nous sommes restés à la maison et avons parlé de ce que nous voulons "
        "faire l'année prochaine.",
        "{} est l'un des|Aujourd'hui, nous allons|Selon les dernières|Pourquoi est-ce que",
    ),
    Language(
        "Gestern hat es den ganzen Tag geregnet, also sind wir zu Hause geblieben und haben darüber gesprochen, was "
        "wir nächstes Jahr machen wollen.",
        "{} ist eine der|Heute geht es um|Nach Angaben der|Warum ist es",
    ),
    Language(
        "Ontem choveu o dia todo, então ficamos em casa e conversamos sobre o que queremos fazer no próximo ano.",
        "{} é um dos|Hoje vamos falar sobre|De acordo com os|Você sabia que",
    ),
    Language(
        "Ieri ha piovuto tutto il giorno, quindi siamo rimasti a casa e abbiamo parlato di cosa vogliamo fare l'anno "
        "prossimo.",
        "{} è uno dei|Oggi parliamo di|Secondo gli ultimi|Perché è",
    ),
    Language(
        "Kemarin hujan sepanjang hari, jadi kami tinggal di rumah dan membicarakan apa yang ingin kami lakukan tahun "
        "depan.",
        "{} adalah salah satu|Hari ini kita akan|Menurut laporan|Mengapa kita",
    ),
    Language(
        "Dün bütün gün yağmur yağdı, bu yüzden evde kaldık ve gelecek yıl ne yapmak istediğimizi konuştuk.",
        "{}, dünyanın en|Bugün sizlere|Yapılan açıklamaya göre|Neden bazı",
    ),
    Language(
        "Hôm qua trời mưa cả ngày nên chúng tôi ở nhà và nói về những việc muốn làm vào năm sau.",
        "{} là một trong những|Hôm nay chúng ta|Theo báo cáo|Tại sao",
    ),
    Language(
        "Вчера весь день шёл дождь, поэтому мы остались дома и говорили о том, что хотим сделать в следующем году.",
        "{} — это один из|Сегодня мы расскажем|По данным|Почему",
    ),
    Language(
        "أمطرت أمس طوال اليوم، لذلك بقينا في المنزل وتحدثنا عما نريد أن نفعله في العام المقبل.",
        "{} هو أحد|سنتحدث اليوم عن|وفقا لتقرير|لماذا",
    ),
    Language(
        "कल पूरे दिन बारिश हुई, इसलिए हम घर पर रहे और बात की कि हम अगले साल क्या करना चाहते हैं।",
        "{} एक प्रसिद्ध|आज हम आपको|रिपोर्ट के अनुसार|क्या आप जानते हैं",
    ),
    Language("昨天下了一整天的雨，所以我们待在家里，聊了聊明年想做的事情。", "{}是一个|今天我们来|据报道，|为什么"),
    Language(
        "昨日は一日中雨だったので、私たちは家にいて、来年やりたいことについて話しました。",
        "{}とは、|今回は、|報道によると、|なぜ",
    ),
    Language(
        "어제는 하루 종일 비가 와서 우리는 집에 있으면서 내년에 하고 싶은 일에 대해 이야기했다.",
        "{}에 대해|오늘은|보도에 따르면|왜 우리는",
    ),
)


def known_languages(model: Model, vocabulary: Vocabulary) -> list[Language]:
    """Other than English."""
    probes = [_ENGLISH_PROBE, *(language.probe for language in LANGUAGES)]
    surprisals = model.surprisals([vocabulary.encode("\n" + probe) for probe in probes])
    limit = _MAX_SURPRISAL_RATIO * min(surprisals)
    return [language for language, surprisal in zip(LANGUAGES, surprisals[1:], strict=True) if surprisal <= limit]
