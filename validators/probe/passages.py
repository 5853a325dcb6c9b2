"""The bundled text: plain prose, model-written for this project, so that no model has it by heart."""

ENGLISH = """\
The village stands at the place where the river leaves the hills and begins to slow down. For most of the year the
water is low and clear, and children cross it on a line of flat stones. In spring, when the snow melts, it rises over
the lower fields and leaves behind a thin layer of mud that keeps the soil rich. The people who live there have learned
to plan their work around it. They plant late, build their barns on high ground, and keep a boat tied up behind the
school, although nobody has needed it for many years.

Bread is made from flour, water, salt and yeast, and most of the work is done by waiting. After the ingredients have
been mixed, the dough is left in a warm place until it has doubled in size. During this time the yeast feeds on the
sugars in the flour and gives off a gas, which is trapped in small bubbles. The baker then shapes the dough, lets it
rise a second time, and puts it in a very hot oven. A good loaf sounds hollow when you knock on the bottom, and it
should be allowed to cool before it is cut.

When my grandmother was young, she worked in the post office of a small town near the coast. She sorted the letters
every morning before the sun came up, and she knew the name of every family in the district. She once told me that she
could tell good news from bad by the way an address was written. I did not believe her at the time, but I have since
noticed that my own handwriting changes when I am worried. She kept the job for thirty years, and on her last day the
whole street came out to thank her.

A computer program is a list of instructions that a machine follows exactly, whether or not they make sense. This is
why a small mistake can have such a large effect. Experienced programmers do not expect to get everything right the
first time. Instead, they write a little code, test it, and then write a little more. When something goes wrong, they
try to find the simplest example that still shows the problem. Very often, the act of explaining the problem to another
person is enough to reveal the answer.

The moon has no light of its own. What we see at night is sunlight that has been reflected from its surface, and the
shape appears to change because we see different amounts of the bright side as it travels around the earth. The whole
cycle takes a little less than a month. The moon also pulls on the oceans, which is the main reason that the tide comes
in and goes out twice a day. Sailors understood the connection long before anyone could explain it, and they used it to
decide when it was safe to leave the harbor.

Last autumn the town council decided to turn the old railway station into a public library. The building had been empty
for a long time, and the roof was in poor condition, so the work took longer than expected. Volunteers spent their
weekends painting the walls and carrying boxes of books up the stairs. The ticket office is now the place where readers
return what they have borrowed, and the waiting room has become a quiet space for students. On the day it opened, more
than four hundred people came to look around, and many of them stayed until it was dark.

Learning a new language as an adult is mostly a matter of patience. At first every sentence has to be put together one
word at a time, and it is hard to hear where one word ends and the next begins. After a few months, common phrases start
to come without effort. Teachers usually say that it is better to practice for twenty minutes every day than for three
hours once a week. They also say that students who are not afraid of making mistakes tend to improve faster, because
they speak more often and are corrected more often.

A forest may look as if it never changes, but it is always being rebuilt. When an old tree falls, sunlight reaches the
ground for the first time in a century, and seeds that have been waiting in the soil begin to grow. Insects and fungi
break down the dead wood and return it to the earth. Birds come to feed on the insects, and they bring more seeds with
them. Within a few years the gap is filled with young trees, all competing for the light, and only one or two of them
will live long enough to reach the top.

We left the house early in order to avoid the traffic, and by nine o'clock we were already in the mountains. The road
was narrow, and we had to stop twice to let a farmer move his sheep. At the top of the pass there was a small restaurant
where we ordered soup and hot tea. The owner asked where we were going and then told us that the bridge on the main road
was closed. She drew a map on the back of the bill, and thanks to her directions we arrived at the lake just in time to
see the sun go down behind the trees.

Prices in a market depend on how much there is to sell and how many people want to buy it. After a good harvest, apples
are cheap, because every farmer has more than enough. After a late frost, the same apples may cost twice as much. High
prices encourage growers to plant more trees, but a tree takes several years to bear fruit, so the supply cannot change
quickly. By the time the new orchards are ready, there may be too many apples again, and the price falls. For this
reason, careful farmers grow more than one crop and save some money in the good years.
"""

CHINESE = """\
这个村子坐落在山脚下，一条小河从村口缓缓流过。一年中的大部分时间，河水又浅又清，孩子们可以踩着石头走到对
岸。到了春天，山上的雪开始融化，河水就会漫过低处的田地，留下一层肥沃的泥土。村里的人早已习惯了这样的生
活，他们把房子建在高处，等水退了以后再去播种。学校后面一直拴着一条小船，虽然已经很多年没有人用过了。

包饺子看起来简单，其实每一步都有讲究。首先要把面粉和水揉成光滑的面团，盖上湿布放半个小时。在等待的时候，
可以把白菜切碎，挤掉多余的水分，再和肉馅拌在一起。饺子皮最好中间厚、四周薄，这样煮的时候才不容易破。每到
过年，全家人都会围坐在桌子旁边，一边聊天一边包饺子。对很多人来说，这个过程比吃饺子本身更加重要。

我的外婆年轻的时候在一个小镇的邮局工作。每天天还没有亮，她就开始整理信件，镇上每一户人家的名字她都记得清
清楚楚。她曾经告诉我，只要看一眼信封上的字，就能猜出里面是好消息还是坏消息。那时候我并不相信，后来才发
现，自己着急的时候写出来的字确实不一样。她在那里工作了三十年，退休的那一天，整条街的人都来向她表示感谢。

计算机程序是一系列指令，不管这些指令是否合理，机器都会严格地执行。因此，一个很小的错误也可能造成严重的后
果。有经验的工程师并不指望一次就把所有的事情做对，他们通常先写一小段代码，经过测试以后再继续往下写。遇到
问题的时候，他们会想办法找到一个最简单的例子。很多时候，只要把问题向别人解释一遍，自己就能找到答案。

月亮本身并不发光，我们在夜晚看到的月光，其实是它反射的太阳光。月亮绕着地球转动，我们看到的明亮部分有时候
多，有时候少，所以它的形状好像每天都在变化。完成一次这样的变化大约需要一个月。月亮的引力还会影响海洋，这
是海水每天涨落的主要原因。早在科学家作出解释之前，海边的渔民就已经掌握了这个规律，并且用它来决定出海的时
间。

去年秋天，市政府决定把废弃的火车站改建成一座公共图书馆。由于房子已经空了很多年，屋顶损坏得十分严重，工程
比原来的计划多用了三个月。许多志愿者利用周末的时间来帮忙，有的粉刷墙壁，有的搬运图书。原来的售票处现在成
了还书的地方，候车室则变成了安静的自习室。开馆那天来了四百多位读者，其中不少人一直待到天黑才离开。

成年人学习一门外语，最需要的是耐心。刚开始的时候，每一句话都要一个词一个词地想，别人说得稍微快一点就听不
懂了。坚持几个月以后，常用的句子就能脱口而出。老师们常说，每天练习二十分钟，比每个星期集中学习三个小时的
效果更好。他们还发现，不怕犯错误的学生往往进步得更快，因为这些学生开口的机会多，得到纠正的机会也多。

森林看上去好像永远不会改变，实际上它一直在不断地更新。一棵老树倒下以后，阳光终于照到了地面，在泥土里等待
多年的种子便开始发芽。昆虫和真菌慢慢地分解枯木，把养分还给大地。鸟儿飞来寻找食物，同时又带来了新的种子。
用不了几年，这片空地就会长满小树。它们为了得到阳光而互相竞争，最后只有一两棵能够长成参天大树。

为了避开堵车，我们一大早就从家里出发了，九点钟的时候已经进了山。山路很窄，我们两次停下车来，让放羊的老人
先过去。山顶上有一家小饭馆，我们在那里吃了面条，喝了热茶。老板娘听说我们要去湖边，就告诉我们大路上的桥正
在维修，还在一张纸上画了一幅地图。按照她指的路线，我们在傍晚顺利到达，正好看见太阳落到树林的后面。

市场上的价格，取决于有多少东西要卖，以及有多少人想买。丰收的年份苹果很便宜，因为每一家果园都有卖不完的苹
果。如果春天遇到了霜冻，同样的苹果可能要贵一倍。价格高了，农民就愿意多种果树，可是果树需要好几年才能结
果，所以产量不会马上增加。等到新的果园开始收获，苹果也许又太多了，价格就会再次下降。因此，有经验的农民总
是同时种植几种作物，并且在收入好的时候存下一些钱。

睡眠对身体健康的影响，比很多人想象的还要大。人在睡觉的时候，大脑并没有停止工作，而是在整理白天学到的知
识。如果长期睡眠不足，不但容易生病，注意力和记忆力也会明显下降。医生建议，每天尽量在相同的时间上床和起
床，晚饭不要吃得太饱，睡觉以前少看手机。这些习惯听起来都很普通，但是真正能够坚持下来的人并不多。
"""

# The lines are wrapped for this file alone.
BUNDLED = {
    "english": [" ".join(paragraph.split()) for paragraph in ENGLISH.split("\n\n")],
    "chinese": ["".join(paragraph.split()) for paragraph in CHINESE.split("\n\n")],
}
